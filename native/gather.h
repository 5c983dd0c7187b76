/* Tensors -> image, with a CRC32C per block and a scan for NaN and infinity. */
#ifndef MITHRIL_GATHER_H
#define MITHRIL_GATHER_H

#include "gate.h"
#include "layout.h"
#include "pool.h"
#include "scan.h"

struct gather_run {
    const uint8_t *source; /* NULL: someone else puts these bytes in the image. */
    int64_t position, nbytes;
    const struct layout *layout; /* NULL: contiguous. */
};

struct gather {
    struct job job;
    uint8_t *image;
    int64_t image_bytes, start, stop, block_bytes;
    /* One per block of the image. NULL: only copy; the bytes between runs are not zeroed either. */
    uint32_t *crcs;
    const struct gather_run *runs;
    size_t run_count;
    /* Optional, with `crcs`, and one per run: what to look for, and a flag that is set if it is there. */
    const struct limit *limits;
    atomic_uchar *flags;
    struct job *after; /* Optional: a submitted job that must end first. */
    struct gate *const *gates;
    size_t gate_count;
};

/* Checks the plan and makes `job` ready to submit. Returns NULL, or what is wrong. */
const char *gather_prepare(struct gather *gather);

#endif
