/* Turns runs into kernel launches and copies, one at a time. It makes no driver call.
 *
 * A large contiguous run is one copy. Small and strided runs go through the staging buffer, where
 * neighbours lie as they do in the image and so share a copy. A round ends when the buffer is full;
 * most plans are a single round, and their copies then run back to back behind one burst of kernels.
 */
#ifndef MITHRIL_CUDA_SCHEDULE_H
#define MITHRIL_CUDA_SCHEDULE_H

#include <stdbool.h>
#include <stddef.h>

#include "pack.h"

/* Below this, starting a copy costs more than moving its bytes. */
#define SMALL_RUN_BYTES (128 << 10)

struct device_run {
    uint64_t address;
    int64_t position, nbytes;
    const struct layout *layout; /* NULL: contiguous. */
};

struct cursor {
    size_t run;
    int64_t at;
    int64_t staged_bytes;
    int64_t staged_stop; /* Where the previous step ended in the image, if it was staged; else 0. */
};

struct schedule {
    const struct device_run *runs;
    size_t run_count;
    uint64_t staging;
    int64_t staging_bytes; /* A multiple of 64. */
    bool upload;

    /* How far it has come. These start zeroed. */
    struct cursor round, cursor;
    unsigned pass;
};

/* A launch of the kernel on `pieces` rows or, with none, a copy between `address` and `position`. */
struct action {
    unsigned pieces;
    struct pack_launch launch;
    uint64_t address;
    int64_t position, nbytes;
};

/* Returns NULL, or what is wrong with the runs for host memory of this size. */
const char *schedule_check(const struct schedule *schedule, int64_t memory_bytes);
/* False at the end. A round is its launches then its copies; in an upload, the reverse. */
bool schedule_next(struct schedule *schedule, struct action *action);

#endif
