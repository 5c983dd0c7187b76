#include "sender.h"

#include "../blocks.h"

#define MAX_BATCH 256
#define MAX_GENTLE_ACTIONS 256 /* A stream blocks the host at about 1,000 entries. */
#define BYTES_PER_THREAD 64
#define MAX_GRID_BLOCKS 1024

/* Copies not yet given to the driver. They have no order among themselves, and need none: two uses of one
 * staging byte have a launch between. */
struct batch {
    size_t count;
    cu_address on_device[MAX_BATCH], on_host[MAX_BATCH];
    size_t sizes[MAX_BATCH];
};

static bool flush(const struct sender *sender, struct batch *batch, struct failure *failure) {
    const struct driver *driver = &sender->device->driver;
    const cu_stream stream = sender->device->stream;
    const size_t count = batch->count;
    const bool upload = sender->schedule.upload;
    batch->count = 0;
    if (count > 1 && sender->batched && (driver->batch_13 || driver->batch_12)) {
        struct copy_attributes attributes = {.source_order = SOURCE_ORDER_STREAM,
                                             .flags = COPY_BESIDE_COMPUTE};
        cu_address *to = upload ? batch->on_device : batch->on_host,
                   *from = upload ? batch->on_host : batch->on_device;
        const cu_attributes all = (cu_attributes)&attributes;
        size_t first = 0, culprit;
        return succeeded(
            failure, "cuMemcpyBatchAsync",
            driver->batch_13
                ? driver->batch_13(to, from, batch->sizes, count, all, &first, 1, stream)
                : driver->batch_12(to, from, batch->sizes, count, all, &first, 1, &culprit, stream));
    }
    for (size_t i = 0; i < count; i++) {
        void *host = (void *)batch->on_host[i];
        if (!(upload ? TRY(cuMemcpyHtoDAsync, batch->on_device[i], host, batch->sizes[i], stream)
                     : TRY(cuMemcpyDtoHAsync, host, batch->on_device[i], batch->sizes[i], stream)))
            return false;
    }
    return true;
}

static bool launch(const struct device *device, struct action *action, struct failure *failure) {
    const struct driver *driver = &device->driver;
    int64_t longest = 0;
    for (unsigned i = 0; i < action->pieces; i++) longest = max(longest, action->launch.pieces[i].nbytes);
    const int64_t blocks = min(1 + (longest - 1) / (PACK_BLOCK_THREADS * BYTES_PER_THREAD), MAX_GRID_BLOCKS);
    void *parameters[] = {&action->launch};
    return TRY(cuLaunchKernel, device->pack, (unsigned)blocks, action->pieces, 1, PACK_BLOCK_THREADS, 1, 1, 0,
               device->stream, parameters, NULL);
}

/* Moves the front of the next copy into the batch. */
static void take_copy(struct sender *sender, struct batch *batch, int64_t most_bytes) {
    struct action *copy = &sender->next;
    const int64_t pinned_bytes = sender->pin_bytes - copy->position % sender->pin_bytes;
    const int64_t nbytes = min(copy->nbytes, min(most_bytes, pinned_bytes));
    batch->on_device[batch->count] = copy->address;
    batch->on_host[batch->count] = (cu_address)(sender->memory + copy->position);
    batch->sizes[batch->count++] = (size_t)nbytes;
    copy->address += (uint64_t)nbytes;
    copy->position += nbytes;
    copy->nbytes -= nbytes;
    sender->sent_bytes += nbytes;
    sender->sent_stop = copy->position;
}

void sender_begin(struct sender *sender) {
    sender->has_next = schedule_next(&sender->schedule, &sender->next);
}

bool sender_send(struct sender *sender, int64_t nbytes, bool gentle, struct failure *failure) {
    struct batch batch;
    batch.count = 0;
    const int64_t before_bytes = sender->sent_bytes;
    for (size_t actions = 0; sender->has_next; actions++) {
        const int64_t copied_bytes = sender->sent_bytes - before_bytes;
        if (copied_bytes == nbytes) break;
        /* With CUDA_DEVICE_MAX_CONNECTIONS=1 all kernels share one queue, so one of ours that waits for a
         * copy holds up the trainer's. */
        if (gentle && (actions == MAX_GENTLE_ACTIONS || (sender->next.pieces && copied_bytes))) break;
        if (sender->next.pieces) {
            if (!flush(sender, &batch, failure) || !launch(sender->device, &sender->next, failure))
                return false;
        } else {
            take_copy(sender, &batch, nbytes - copied_bytes);
            if (batch.count == MAX_BATCH && !flush(sender, &batch, failure)) return false;
            if (sender->next.nbytes) continue;
        }
        sender->has_next = schedule_next(&sender->schedule, &sender->next);
    }
    return flush(sender, &batch, failure);
}
