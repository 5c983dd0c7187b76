/* CRC32C, alone or fused with a copy and a scan, and parity: one kernel per instruction set, chosen at run
 * time. */
#ifndef MITHRIL_KERNEL_H
#define MITHRIL_KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "scan.h"

#define LINE_BYTES 64
#define CRC_INITIAL 0xffffffffu

/* `state` is the raw shift register: CRC_INITIAL at the start, inverted at the end. */
struct kernel {
    const char *name;
    bool (*supported)(void);
    uint32_t (*crc)(uint32_t state, const uint8_t *source, size_t nbytes);
    /* Reads the source once, so the checksum is that of the bytes stored even if the source changes.
     * The stores may bypass the cache: call kernel_fence() before another thread relies on them. */
    uint32_t (*copy)(uint32_t state, uint8_t *target, const uint8_t *source, size_t nbytes);
    /* `copy`, or `crc` if `target` is NULL, which adds the bytes to `scan` as they pass. They are whole
     * floats, and `target` is a multiple of 8. */
    uint32_t (*scan)(uint32_t state, uint8_t *target, const uint8_t *source, size_t nbytes,
                     struct scan *scan);
    /* The same stores with no checksum. */
    void (*move)(uint8_t *target, const uint8_t *source, size_t nbytes);
    /* target ^= factor * source, byte by byte in GF(2^8). They must not overlap. Needs no fence. */
    void (*add_scaled)(uint8_t *target, const uint8_t *source, size_t nbytes, uint8_t factor);
};

extern const struct kernel kernel_portable, kernel_sse42, kernel_avx2, kernel_avx512, kernel_armv8;

/* Whether copies walk several pages side by side. That is faster on Intel's cores. On AMD's it gains
 * nothing, and is six times slower when source and target lie at about the same place in their pages. */
extern bool kernel_interleaves;

/* The kernels that this CPU can run, best first; NULL past the last. */
const struct kernel *kernel_at(size_t index);
const struct kernel *kernel_current(void);
/* Overrides the choice. False if this CPU has no kernel of that name. */
bool kernel_select(const char *name);
void kernel_fence(void);

#endif
