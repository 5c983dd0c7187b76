/* The body of every vector kernel: CRC32C by carry-less folding, with an optional copy and scan.
 *
 * A 128-bit lane that stands D bytes before another has the same effect on the CRC as the product of
 * its halves with two constants, XORed into that other lane. WAYS accumulators roll along the input
 * like this and are then folded into one vector, which the scalar CRC instruction finishes.
 *
 * The including file defines TARGET, the type `vector`, WAYS, STEP_KEYS (for D = WAYS vectors),
 * VECTOR_KEYS (D = one vector), and load, stream, keys, fold, xor_state, crc_word and crc_byte.
 */
#include <string.h>

#include "kernel.h"

/* x^(8D+31) and x^(8D-33) modulo the polynomial, bit-reflected. */
#define KEYS_16 0xf20c0dfe, 0x493c7d27
#define KEYS_32 0x3da6d0cb, 0xba4fc28e
#define KEYS_64 0x740eef02, 0x9e4addf8
#define KEYS_128 0x6992cea2, 0x0d3b6092
#define KEYS_256 0xdcb17aa4, 0xb9e02b86
#define KEYS_4096 0xc2a5b65e, 0x82f89c77

#define STEP_BYTES (WAYS * sizeof(vector))
#define LINE_VECTORS (LINE_BYTES / sizeof(vector))
#define PAGE_BYTES 4096
#define GROUP_PAGES 4
#define GROUP_BYTES (GROUP_PAGES * PAGE_BYTES)
#define UNROLL _Pragma("GCC unroll 8")
#if defined(__aarch64__)
#define VECTOR_REGISTER "+w"
#else
#define VECTOR_REGISTER "+x"
#endif
#define INLINE static inline __attribute__((always_inline)) TARGET

/* Unsigned, since sums wrap, and x86 before AVX-512 has no signed shift of 64-bit words. */
typedef uint64_t words __attribute__((vector_size(sizeof(vector))));

/* What is done with each vector on its way. Inlining settles the flags, so no loop tests them. */
struct pass {
    bool stores, scans;
    uint8_t *target;
    const uint8_t *source;
    words magnitudes, bias, sums; /* A `struct scan` in every word. */
};

INLINE uint32_t scalar(uint32_t state, const uint8_t *p, size_t nbytes) {
    for (; nbytes >= 8; p += 8, nbytes -= 8) {
        uint64_t word;
        memcpy(&word, p, 8);
        state = crc_word(state, word);
    }
    for (; nbytes; p++, nbytes--) state = crc_byte(state, *p);
    return state;
}

INLINE vector take(struct pass *pass, size_t at) {
    vector value = load(pass->source + at);
    if (pass->stores) {
        __asm__("" : VECTOR_REGISTER(value)); /* Or the compiler may load it again for the checksum. */
        stream(pass->target + at, value);
    }
    if (pass->scans) pass->sums |= ((words)value & pass->magnitudes) + pass->bias;
    return value;
}

INLINE void prefetch(const uint8_t *source, size_t at) {
    __builtin_prefetch((const void *)((uintptr_t)source + at), 0, 2);
}

/* Walks several pages side by side. The hardware prefetcher follows each page on its own, so this keeps
 * more reads in flight than one stream does, and memory latency is what limits a core. */
INLINE uint32_t group(uint32_t state, struct pass *pass, size_t start) {
    const vector line_keys = keys(KEYS_64);
    vector sums[GROUP_PAGES][LINE_VECTORS];
    UNROLL
    for (size_t page = 0; page < GROUP_PAGES; page++) {
        UNROLL
        for (size_t i = 0; i < LINE_VECTORS; i++)
            sums[page][i] = take(pass, start + page * PAGE_BYTES + i * sizeof(vector));
    }
    sums[0][0] = xor_state(sums[0][0], state);
    for (size_t line = start + LINE_BYTES; line < start + PAGE_BYTES; line += LINE_BYTES) {
        UNROLL
        for (size_t page = 0; page < GROUP_PAGES; page++) {
            const size_t at = line + page * PAGE_BYTES;
            prefetch(pass->source, at + GROUP_BYTES);
            UNROLL
            for (size_t i = 0; i < LINE_VECTORS; i++)
                sums[page][i] = fold(sums[page][i], line_keys, take(pass, at + i * sizeof(vector)));
        }
    }
    vector sum = {0};
    UNROLL
    for (size_t i = 0; i < LINE_VECTORS; i++) {
        vector column = sums[0][i];
        UNROLL
        for (size_t page = 1; page < GROUP_PAGES; page++)
            column = fold(column, keys(KEYS_4096), sums[page][i]);
        sum = fold(sum, keys(VECTOR_KEYS), column);
    }
    return scalar(0, (const uint8_t *)&sum, sizeof sum);
}

/* `nbytes` is a whole number of lines; if the pass stores, its target starts on a line. */
INLINE uint32_t lines(uint32_t state, struct pass *pass, size_t nbytes) {
    size_t at = 0;
    const bool groups = !pass->stores || kernel_interleaves;
    for (; groups && nbytes - at >= GROUP_BYTES; at += GROUP_BYTES) state = group(state, pass, at);
    if (at == nbytes) return state;

    const vector vector_keys = keys(VECTOR_KEYS), step_keys = keys(STEP_KEYS);
    vector sum = xor_state(take(pass, at), state);
    if (nbytes - at >= STEP_BYTES) {
        vector sums[WAYS] = {sum};
        UNROLL
        for (size_t i = 1; i < WAYS; i++) sums[i] = take(pass, at + i * sizeof(vector));
        for (at += STEP_BYTES; nbytes - at >= STEP_BYTES; at += STEP_BYTES) {
            UNROLL
            for (size_t line = 0; line < STEP_BYTES; line += LINE_BYTES)
                prefetch(pass->source, at + line + PAGE_BYTES);
            UNROLL
            for (size_t i = 0; i < WAYS; i++)
                sums[i] = fold(sums[i], step_keys, take(pass, at + i * sizeof(vector)));
        }
        sum = sums[0];
        UNROLL
        for (size_t i = 1; i < WAYS; i++) sum = fold(sum, vector_keys, sums[i]);
    } else {
        at += sizeof(vector);
    }
    for (; at < nbytes; at += sizeof(vector)) sum = fold(sum, vector_keys, take(pass, at));
    return scalar(0, (const uint8_t *)&sum, sizeof sum);
}

/* Here and below, `scan` is NULL or known not to be. */
INLINE uint32_t partial_line(uint32_t state, bool stores, uint8_t *target, const uint8_t *source, size_t at,
                             size_t nbytes, struct scan *scan) {
    if (!nbytes) return state;
    const uint8_t *bytes = stores ? memcpy(target + at, source + at, nbytes) : source + at;
    if (scan) scan_words(scan, bytes, nbytes);
    return scalar(state, bytes, nbytes);
}

INLINE uint32_t whole(uint32_t state, bool stores, uint8_t *target, const uint8_t *source, size_t nbytes,
                      struct scan *scan) {
    size_t head = stores ? -(uintptr_t)target % LINE_BYTES : 0;
    if (head > nbytes) head = nbytes;
    const size_t tail = (nbytes - head) % LINE_BYTES, body = nbytes - head - tail;
    struct pass pass = {stores, scan != NULL, stores ? target + head : NULL, source + head, {0}, {0}, {0}};
    if (scan) {
        pass.magnitudes += scan->magnitudes;
        pass.bias += scan->bias;
    }
    state = partial_line(state, stores, target, source, 0, head, scan);
    state = lines(state, &pass, body);
    for (size_t i = 0; scan && i < sizeof(words) / 8; i++) scan->sums |= pass.sums[i];
    return partial_line(state, stores, target, source, head + body, tail, scan);
}

static TARGET uint32_t crc(uint32_t state, const uint8_t *source, size_t nbytes) {
    return whole(state, false, NULL, source, nbytes, NULL);
}

static TARGET uint32_t copy(uint32_t state, uint8_t *target, const uint8_t *source, size_t nbytes) {
    return whole(state, true, target, source, nbytes, NULL);
}

static TARGET uint32_t copy_and_scan(uint32_t state, uint8_t *target, const uint8_t *source, size_t nbytes,
                                     struct scan *scan) {
    struct scan own = *scan; /* No store to the target can reach this one. */
    state = target ? whole(state, true, target, source, nbytes, &own)
                   : whole(state, false, NULL, source, nbytes, &own);
    scan->sums = own.sums;
    return state;
}

static TARGET void move(uint8_t *target, const uint8_t *source, size_t nbytes) {
    struct pass pass = {.stores = true, .target = target, .source = source};
    size_t at = -(uintptr_t)target % LINE_BYTES;
    if (at > nbytes) at = nbytes;
    memcpy(target, source, at);
    for (; kernel_interleaves && nbytes - at >= GROUP_BYTES; at += GROUP_BYTES) {
        for (size_t line = at; line < at + PAGE_BYTES; line += LINE_BYTES) {
            UNROLL
            for (size_t page = 0; page < GROUP_PAGES; page++) {
                prefetch(source, line + page * PAGE_BYTES + GROUP_BYTES);
                UNROLL
                for (size_t i = 0; i < LINE_VECTORS; i++)
                    take(&pass, line + page * PAGE_BYTES + i * sizeof(vector));
            }
        }
    }
    for (; nbytes - at >= LINE_BYTES; at += LINE_BYTES) {
        prefetch(source, at + PAGE_BYTES);
        UNROLL
        for (size_t i = 0; i < LINE_VECTORS; i++) take(&pass, at + i * sizeof(vector));
    }
    memcpy(target + at, source + at, nbytes - at);
}
