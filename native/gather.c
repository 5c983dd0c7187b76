#include "gather.h"

#include <string.h>

#include "blocks.h"
#include "kernel.h"

#define SCRATCH_BYTES 8192

static inline void pack_cells(uint8_t *target, const uint8_t *source, int64_t cells, int64_t cell_bytes,
                              int64_t stride_bytes) {
    for (int64_t i = 0; i < cells; i++)
        memcpy(target + i * cell_bytes, source + i * stride_bytes, (size_t)cell_bytes);
}

/* Copies bytes [at, at + nbytes) of a strided run's row-major form, a row at a time. */
static void pack(uint8_t *target, const struct gather_run *run, int64_t at, int64_t nbytes) {
    const struct layout *layout = run->layout;
    const int64_t cell_bytes = layout->cell_bytes, row_cells = layout->shape[layout->dims - 1];
    const int64_t stride_bytes = layout->stride_bytes[layout->dims - 1];
    for (int64_t n; nbytes; target += n, at += n, nbytes -= n) {
        const uint8_t *source = run->source + layout_offset(layout, at);
        if (at % cell_bytes || nbytes < cell_bytes) {
            n = min(cell_bytes - at % cell_bytes, nbytes);
            memcpy(target, source, (size_t)n);
            continue;
        }
        int64_t cells = min(row_cells - at / cell_bytes % row_cells, nbytes / cell_bytes);
        switch (cell_bytes) { /* A constant size turns each memcpy into one move. */
        case 1: pack_cells(target, source, cells, 1, stride_bytes); break;
        case 2: pack_cells(target, source, cells, 2, stride_bytes); break;
        case 4: pack_cells(target, source, cells, 4, stride_bytes); break;
        case 8: pack_cells(target, source, cells, 8, stride_bytes); break;
        default: pack_cells(target, source, cells, cell_bytes, stride_bytes);
        }
        n = cells * cell_bytes;
    }
}

/* Sums `source` and, unless `target` is NULL, copies it. Sets `found` if it reaches the limit. */
static uint32_t put(const struct kernel *kernel, uint32_t state, uint8_t *target, const uint8_t *source,
                    size_t nbytes, struct limit limit, bool *found) {
    if (limit.item_bytes && !limit_is_one_byte(limit)) {
        struct scan scan = scan_for(limit);
        state = kernel->scan(state, target, source, nbytes, &scan);
        *found |= scan_found(&scan);
        return state;
    }
    state = target ? kernel->copy(state, target, source, nbytes) : kernel->crc(state, source, nbytes);
    *found |= limit_is_reached(limit, source, nbytes); /* While the source is in the cache. */
    return state;
}

/* The run's bytes from the image position `at`. */
static uint32_t put_run(const struct gather *gather, const struct kernel *kernel, uint32_t state,
                        const struct gather_run *run, int64_t at, int64_t nbytes) {
    const struct limit limit = gather->limits ? gather->limits[run - gather->runs] : (struct limit){0};
    uint8_t *target = gather->image + at;
    bool found = false;
    if (!run->source) {
        state = put(kernel, state, NULL, target, (size_t)nbytes, limit, &found);
    } else if (!run->layout) {
        state = put(kernel, state, target, run->source + (at - run->position), (size_t)nbytes, limit, &found);
    } else {
        uint8_t scratch[SCRATCH_BYTES];
        for (int64_t done = 0; done < nbytes; done += SCRATCH_BYTES) {
            int64_t n = min(nbytes - done, SCRATCH_BYTES);
            pack(scratch, run, at - run->position + done, n);
            state = put(kernel, state, target + done, scratch, (size_t)n, limit, &found);
        }
    }
    if (found) atomic_store_explicit(&gather->flags[run - gather->runs], 1, memory_order_relaxed);
    return state;
}

static uint32_t put_zeros(const struct kernel *kernel, uint32_t state, uint8_t *target, int64_t nbytes) {
    static const uint8_t zeros[SCRATCH_BYTES];
    for (int64_t done = 0; done < nbytes; done += SCRATCH_BYTES)
        state = kernel->copy(state, target + done, zeros, (size_t)min(nbytes - done, SCRATCH_BYTES));
    return state;
}

static const struct gather_run *first_run_ending_after(const struct gather *gather, int64_t position) {
    size_t low = 0, high = gather->run_count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (gather->runs[middle].position + gather->runs[middle].nbytes > position)
            high = middle;
        else
            low = middle + 1;
    }
    return gather->runs + low;
}

static void run_task(struct job *job, size_t task) {
    const struct gather *gather = (const struct gather *)job;
    const struct kernel *kernel = kernel_current();
    const int64_t span = task_bytes(gather->block_bytes);
    int64_t at = gather->start + (int64_t)task * span;
    const int64_t stop = min(at + span, gather->stop);
    if (gather->after) pool_help(gather->after, 0);
    for (size_t i = 0; i < gather->gate_count; i++) gather->gates[i]->wait(gather->gates[i], stop);

    const struct gather_run *run = first_run_ending_after(gather, at),
                            *end = gather->runs + gather->run_count;
    while (at < stop) {
        const int64_t block = at / gather->block_bytes, block_stop = at + gather->block_bytes;
        uint32_t state = CRC_INITIAL;
        for (int64_t until; at < block_stop; at = until) {
            if (run == end || at < run->position) {
                until = run == end ? block_stop : min(run->position, block_stop);
                if (gather->crcs) state = put_zeros(kernel, state, gather->image + at, until - at);
                continue;
            }
            until = min(run->position + run->nbytes, block_stop);
            if (!gather->crcs && run->source && !run->layout)
                kernel->move(gather->image + at, run->source + (at - run->position), (size_t)(until - at));
            else if (gather->crcs || run->source)
                state = put_run(gather, kernel, state, run, at, until - at);
            if (until == run->position + run->nbytes) run++;
        }
        if (gather->crcs) gather->crcs[block] = ~state;
    }
    kernel_fence();
}

/* No float may be cut where a line, a block or the scratch buffer ends. */
static bool can_scan(const struct gather *gather, const struct gather_run *run, struct limit limit) {
    if (!limit.item_bytes) return true;
    const uintptr_t edges = (uintptr_t)gather->image | (uintptr_t)(gather->block_bytes | run->position);
    return limit_is_valid(limit) && edges % 8 == 0 && !(run->nbytes & (limit.item_bytes - 1));
}

const char *gather_prepare(struct gather *gather) {
    if (gather->block_bytes < 1) return "the block size must be positive";
    if (gather->start < 0 || gather->stop < gather->start || gather->stop > gather->image_bytes)
        return "the range lies outside the image";
    if (gather->start % gather->block_bytes || gather->stop % gather->block_bytes)
        return "the range is not a whole number of blocks";
    int64_t at = gather->start;
    for (size_t i = 0; i < gather->run_count; i++) {
        const struct gather_run *run = &gather->runs[i];
        if (run->position < at || run->nbytes < 1 || run->nbytes > gather->stop - run->position)
            return "a run is empty, out of order, overlaps another or lies outside the range";
        if (run->layout && !layout_holds(run->layout, run->nbytes)) return "a layout does not match its run";
        if (gather->limits && !can_scan(gather, run, gather->limits[i]))
            return "a limit is malformed, or its run is not whole floats at a multiple of 8";
        at = run->position + run->nbytes;
    }
    const int64_t span = task_bytes(gather->block_bytes);
    gather->job.run = run_task;
    gather->job.tasks = (size_t)((gather->stop - gather->start + span - 1) / span);
    return NULL;
}
