/* Drives the C code without Python, so that it can run under sanitizers and emulators.
 *
 *   check crc            for each kernel, prints "kernel offset length crc" for slices of standard input
 *   check parity         compares each kernel's add_scaled with long multiplication, and prints its name
 *   check scan           moves one faulty float through each kernel's scan, and prints its name
 *   check plans [best]   runs seeded random plans against plain models, on each kernel or the best
 *
 * Every buffer is allocated at its exact size, so that AddressSanitizer sees one byte too many. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "blocks.h"
#include "cuda/schedule.h"
#include "gather.h"
#include "kernel.h"
#include "scatter.h"

#define MAX_RUNS 600

static __thread unsigned seed;

static int64_t below(int64_t limit) { return rand_r(&seed) % limit; }

static uint8_t *noise(int64_t nbytes) {
    uint8_t *bytes = malloc(nbytes);
    uint32_t state = rand_r(&seed);
    for (int64_t i = 0; i < nbytes; i++) bytes[i] = (state = state * 1664525 + 1013904223) >> 24;
    return bytes;
}

static void print_crcs_of(const uint8_t *input, size_t input_bytes) {
    for (size_t k = 0; kernel_at(k); k++) {
        for (size_t nbytes = 0; nbytes + 64 < input_bytes; nbytes += nbytes < 1100 ? 1 : nbytes / 3) {
            const size_t from = below(64), to = below(64);
            uint8_t *source = memcpy(malloc(from + nbytes), input, from + nbytes),
                    *target = calloc(to + nbytes, 1);
            const uint32_t state = kernel_at(k)->copy(CRC_INITIAL, target + to, source + from, nbytes);
            kernel_fence();
            assert(state == kernel_at(k)->crc(CRC_INITIAL, source + from, nbytes));
            assert(memcmp(target + to, source + from, nbytes) == 0);
            memset(target + to, 0, nbytes);
            kernel_at(k)->move(target + to, source + from, nbytes);
            kernel_fence();
            assert(memcmp(target + to, source + from, nbytes) == 0);
            for (size_t i = 0; i < to; i++) assert(target[i] == 0);
            printf("%s %zu %zu %u\n", kernel_at(k)->name, from, nbytes, ~state);
            free(source);
            free(target);
        }
    }
}

static void print_crcs(void) {
    static uint8_t input[1 << 17];
    const size_t input_bytes = fread(input, 1, sizeof input, stdin);
    for (int order = 0; order < 2; order++) {
        kernel_interleaves = order;
        print_crcs_of(input, input_bytes);
    }
}

static uint8_t multiply(unsigned a, unsigned b) {
    unsigned product = 0;
    for (int bit = 0; bit < 8; bit++) product ^= (a << bit) * (b >> bit & 1);
    for (int bit = 14; bit >= 8; bit--) product ^= (0x11d << (bit - 8)) * (product >> bit & 1);
    return product;
}

static void check_add_scaled(const struct kernel *kernel, size_t nbytes, uint8_t factor) {
    const size_t from = below(64), to = below(64), first = below(256);
    uint8_t *source = malloc(from + nbytes), *target = noise(to + nbytes),
            *expected = memcpy(malloc(to + nbytes), target, to + nbytes);
    for (size_t i = 0; i < nbytes; i++) {
        source[from + i] = first + 37 * i; /* Any 256 in a row hold every value. */
        expected[to + i] ^= multiply(factor, source[from + i]);
    }
    kernel->add_scaled(target + to, source + from, nbytes, factor);
    assert(memcmp(target, expected, to + nbytes) == 0);
    free(source);
    free(target);
    free(expected);
}

static void check_parity(void) {
    for (size_t k = 0; kernel_at(k); k++) {
        for (int factor = 0; factor < 256; factor++) check_add_scaled(kernel_at(k), 400 + below(600), factor);
        for (size_t nbytes = 0; nbytes < 100000; nbytes += nbytes < 400 ? 1 : nbytes + 1) {
            check_add_scaled(kernel_at(k), nbytes, 1);
            check_add_scaled(kernel_at(k), nbytes, below(256));
        }
        puts(kernel_at(k)->name);
    }
}

static void put_float(uint8_t *p, int64_t item_bytes, uint64_t bits) {
    memcpy(p, &bits, item_bytes); /* Every CPU that runs this is little-endian. */
}

/* All floats are just below the limit, with either sign, except that the one at `faulty` is on it. */
static void check_scan_of(const struct kernel *kernel, struct limit limit, int64_t count, int64_t step) {
    const int64_t size = limit.item_bytes, nbytes = count * size, from = below(64), to = 8 * below(8);
    const uint64_t sign = (uint64_t)1 << (8 * size - 1);
    uint8_t *source = malloc(from + nbytes), *target = malloc(to + nbytes), *floats = source + from;
    for (int64_t i = 0; i < count; i++)
        put_float(floats + i * size, size, (limit.least - 1) | sign * below(2));
    for (int64_t faulty = count; faulty >= 0; faulty -= faulty == count ? 1 : step) {
        if (faulty < count) put_float(floats + faulty * size, size, limit.least | sign * below(2));
        struct scan copied = scan_for(limit), summed = copied;
        const uint32_t state = kernel->crc(CRC_INITIAL, floats, nbytes);
        assert(kernel->scan(CRC_INITIAL, target + to, floats, nbytes, &copied) == state);
        assert(kernel->scan(CRC_INITIAL, NULL, floats, nbytes, &summed) == state);
        kernel_fence();
        assert(memcmp(target + to, floats, nbytes) == 0);
        assert(scan_found(&copied) == (faulty < count) && scan_found(&summed) == (faulty < count));
        if (faulty < count) put_float(floats + faulty * size, size, limit.least - 1);
    }
    free(source);
    free(target);
}

static void check_scan(void) {
    const struct limit limits[] = {{1, 0x7c}, {2, 0x7f80}, {4, 0x7f800001}, {8, 0x7ff0000000000000}};
    for (size_t k = 0; kernel_at(k); k++) {
        for (size_t i = 0; i < sizeof limits / sizeof *limits; i++) {
            const int64_t size = limits[i].item_bytes;
            for (int64_t count = 1; count * size < 800; count += 1 + count / 2)
                check_scan_of(kernel_at(k), limits[i], count, 1);
            for (int order = 0; order < 2; order++) {
                kernel_interleaves = order;
                check_scan_of(kernel_at(k), limits[i], 17000 / size, 272 / size);
            }
        }
        puts(kernel_at(k)->name);
    }
}

/* Random tensors, and the image that they should make. */
struct sample {
    size_t count;
    struct gather_run runs[MAX_RUNS];
    struct layout layouts[MAX_RUNS];
    uint8_t *expected;
    int64_t block_bytes, image_bytes;
};

static void make_sample(struct sample *sample, bool strided) {
    int64_t at = 0;
    sample->count = below(4) ? below(30) : MAX_RUNS;
    sample->expected = NULL;
    for (size_t i = 0; i < sample->count; i++) {
        const int64_t position = at + (-at & 63) + (below(8) ? 0 : 64 * below(100));
        const int64_t cell = strided && sample->count < MAX_RUNS && !below(3) ? 1 + below(32) : 0;
        const int64_t a = 1 + below(9), b = 1 + below(30), c = 1 + below(9);
        const int64_t sa = cell * below(3), sb = cell * below(40), sc = cell * below(99);
        const int64_t nbytes =
            cell ? cell * a * b * c : 1 + below(below(2 + sample->count / 2) ? 700 : 900000);
        const uint8_t *source = noise(cell ? (a - 1) * sa + (b - 1) * sb + (c - 1) * sc + cell : nbytes);
        sample->layouts[i] = (struct layout){0, cell, 3, {a, b, c}, {sa, sb, sc}};
        sample->runs[i] = (struct gather_run){source, position, nbytes, cell ? &sample->layouts[i] : NULL};
        uint8_t *out = (sample->expected = realloc(sample->expected, position + nbytes)) + position;
        memset(sample->expected + at, 0, position - at);
        if (!cell) memcpy(out, source, nbytes);
        for (int64_t x = 0; cell && x < a; x++)
            for (int64_t y = 0; y < b; y++)
                for (int64_t z = 0; z < c; z++, out += cell)
                    memcpy(out, source + x * sa + y * sb + z * sc, cell);
        at = position + nbytes;
    }
    sample->block_bytes = 4096 * (1 + below(20));
    sample->image_bytes = (at / sample->block_bytes + 1) * sample->block_bytes;
    sample->expected = realloc(sample->expected, sample->image_bytes);
    memset(sample->expected + at, 0, sample->image_bytes - at);
}

static void free_sample(struct sample *sample) {
    for (size_t i = 0; i < sample->count; i++) free((void *)sample->runs[i].source);
    free(sample->expected);
}

static void *help(void *job) {
    pool_help(job, 2);
    return NULL;
}

static void check_scatter(const struct sample *sample, const uint32_t *crcs) {
    struct scatter_run runs[40];
    const int64_t blocks = sample->image_bytes / sample->block_bytes, damaged = below(sample->image_bytes);
    struct scatter scatter = {.window = sample->expected,
                              .stop = sample->image_bytes,
                              .crcs = crcs,
                              .block_bytes = sample->block_bytes,
                              .bad = calloc(blocks, 1),
                              .runs = runs};
    bool touched = false;
    sample->expected[damaged] ^= 1;
    for (int64_t at = below(999); at < scatter.stop && scatter.run_count < 40;
         at += below(scatter.stop / 9)) {
        const int64_t nbytes = 1 + below(min(scatter.stop - at, scatter.stop / 5)),
                      block = damaged / scatter.block_bytes;
        runs[scatter.run_count++] = (struct scatter_run){below(5) ? malloc(nbytes) : NULL, at, nbytes, 0};
        touched |= at / scatter.block_bytes <= block && block <= (at + nbytes - 1) / scatter.block_bytes;
    }
    assert(!scatter_prepare(&scatter));
    pool_submit(&scatter.job, 0);
    pool_help(&scatter.job, below(3));
    for (int64_t i = 0; i < blocks; i++)
        assert(scatter.bad[i] == (touched && i == damaged / scatter.block_bytes));
    for (size_t i = 0; i < scatter.run_count; i++) {
        assert(!runs[i].target ||
               memcmp(runs[i].target, sample->expected + runs[i].position, runs[i].nbytes) == 0);
        free(runs[i].target);
    }
    free(scatter.bad);
}

static void check_gather(void) {
    struct sample sample;
    struct gather_run landed[MAX_RUNS];
    make_sample(&sample, true);
    const int64_t blocks = sample.image_bytes / sample.block_bytes;
    uint32_t *crcs = malloc(blocks * 4);
    struct gather first = {.image = memset(malloc(sample.image_bytes), 0xAA, sample.image_bytes),
                           .image_bytes = sample.image_bytes,
                           .stop = sample.image_bytes,
                           .block_bytes = sample.block_bytes,
                           .runs = sample.runs,
                           .run_count = sample.count};
    struct gather second = first, *last = below(2) ? &first : &second;
    for (size_t i = 0; i < sample.count; i++)
        landed[i] = (struct gather_run){NULL, sample.runs[i].position, sample.runs[i].nbytes, NULL};
    second.runs = landed;
    second.after = &first.job;
    last->crcs = crcs;
    struct limit limits[MAX_RUNS];
    atomic_uchar flags[MAX_RUNS] = {0};
    for (size_t i = 0; i < sample.count; i++) { /* Noise reaches some of these, and misses others. */
        const struct limit choices[] = {{0, 0}, {1, 0x7f}, {1, 0x80}, {2, 0x7ff0}, {4, 0x7fff0000}};
        limits[i] = choices[below(sample.runs[i].nbytes % 4 ? 3 : 5)];
    }
    last->limits = limits;
    last->flags = flags;
    assert(!gather_prepare(&first) && !gather_prepare(&second));
    pool_submit(&first.job, below(3));
    if (last == &second) pool_submit(&second.job, below(3));
    pthread_t helper;
    pthread_create(&helper, NULL, help, &last->job);
    pool_wait(&last->job);
    assert(memcmp(first.image, sample.expected, sample.image_bytes) == 0);
    for (int64_t i = 0; i < blocks; i++)
        assert(crcs[i] ==
               ~kernel_current()->crc(CRC_INITIAL, first.image + i * first.block_bytes, first.block_bytes));
    for (size_t i = 0; i < sample.count; i++)
        assert(flags[i] == limit_is_reached(limits[i], first.image + landed[i].position, landed[i].nbytes));
    pthread_join(helper, NULL);
    check_scatter(&sample, crcs);
    free(first.image);
    free(crcs);
    free_sample(&sample);
}

static void run_here(struct schedule *schedule, uint8_t *host) {
    for (struct action action; schedule_next(schedule, &action);) {
        const unsigned threads = 1 + below(9);
        for (unsigned row = 0; row < action.pieces; row++)
            for (unsigned thread = 0; thread < threads; thread++)
                pack_thread(&action.launch, row, thread, threads);
        if (action.pieces) continue;
        assert(action.nbytes > 0);
        memcpy(schedule->upload ? (void *)action.address : host + action.position,
               schedule->upload ? host + action.position : (void *)action.address, action.nbytes);
    }
}

/* Every fifth run belongs to another device, and must be left alone. */
static void check_schedule(bool upload) {
    struct sample sample;
    struct device_run runs[MAX_RUNS];
    make_sample(&sample, !upload);
    const int64_t staging_bytes = 64 * (1 + below(below(2) ? 50 : 9000));
    struct schedule schedule = {runs, 0, (uint64_t)aligned_alloc(64, staging_bytes), staging_bytes, upload};
    uint8_t *host = memcpy(malloc(sample.image_bytes), sample.expected, sample.image_bytes);
    for (size_t i = 0; i < sample.count; i++) {
        const struct gather_run *run = &sample.runs[i];
        if (i % 5 == 4 && sample.count < MAX_RUNS) continue;
        runs[schedule.run_count++] =
            (struct device_run){(uint64_t)run->source, run->position, run->nbytes, run->layout};
        memset(upload ? (void *)run->source : host + run->position, 0xAA, run->nbytes);
    }
    assert(!schedule_check(&schedule, sample.image_bytes));
    run_here(&schedule, host);
    for (size_t i = 0; i < sample.count; i++) {
        const struct gather_run *run = &sample.runs[i];
        assert(memcmp(upload ? run->source : host + run->position, sample.expected + run->position,
                      run->nbytes) == 0);
    }
    free(host);
    free((void *)schedule.staging);
    free_sample(&sample);
}

static void *check_plans(void *first_seed) {
    seed = (uintptr_t)first_seed;
    for (int round = 0; round < 5; round++) {
        check_gather();
        check_schedule(false);
        check_schedule(true);
    }
    return NULL;
}

int main(int argc, char **argv) {
    if (strcmp(argv[1], "crc") == 0) return print_crcs(), 0;
    if (strcmp(argv[1], "parity") == 0) return check_parity(), 0;
    if (strcmp(argv[1], "scan") == 0) return check_scan(), 0;
    for (uintptr_t k = 0; kernel_at(k) && (argc < 3 || k < 1); k++) {
        pthread_t other;
        assert(kernel_select(kernel_at(k)->name));
        pthread_create(&other, NULL, check_plans, (void *)(2 * k));
        check_plans((void *)(2 * k + 1));
        pthread_join(other, NULL);
        puts(kernel_current()->name);
    }
}
