/* A whole plan on its way through a device's side stream, and the thread that feeds it there.
 *
 * A stream that holds too much blocks the host, and a copy engine serves one stream for as long as that has
 * a copy ready. So a transfer in the background has one part on the stream at a time. The caller sends the
 * first, and the feeder sends each later one when the last has landed. The trainer's own copies, such as
 * `loss.item()`, pass in between.
 *
 * Another stream can only wait for an event that is recorded already. So whoever needs the end of the
 * transfer sends all the rest, in as few entries as the tensors allow. Waiting on a word in memory instead
 * would hide the order from the driver, which may then queue our copies behind the wait, for ever.
 *
 * Only the feeder waits in the driver. Every other thread waits for it.
 */
#ifndef MITHRIL_CUDA_TRANSFER_H
#define MITHRIL_CUDA_TRANSFER_H

#include <stdatomic.h>
#include <time.h>

#include "../gate.h"
#include "sender.h"

/* When the rest is sent at once, this bounds the events by which the checksums follow it. */
#define MAX_MARKS 64

struct mark {
    cu_event event;
    int64_t stop; /* When the event has passed, every byte before this position has landed. */
};

struct transfer {
    struct gate gate;
    struct device *device;
    int64_t total_bytes;
    double bytes_per_s;
    pthread_t feeder;
    bool has_feeder;
    _Atomic int64_t landed_stop; /* INT64_MAX when it is over, and nothing runs any more. */

    /* Under the device's lock. */
    struct sender sender;
    struct mark marks[MAX_MARKS];
    size_t mark_count, passed_count;
    struct timespec next_part_at;
    struct failure failure;
    pthread_cond_t landed, hurried;
};

struct transfer_request {
    const struct device_run *runs; /* With their layouts, they must last as long as the transfer. */
    size_t run_count;
    uint8_t *memory;
    int64_t memory_bytes, pin_bytes;
    bool upload, batched;
    double bytes_per_s; /* 0: all at once. Else in the background, and no faster than this. */
    cu_stream after;    /* The transfer follows what this stream holds now. */
};

/* `transfer` starts zeroed. On failure nothing is left running. Either way, end with transfer_destroy. */
bool transfer_start(struct transfer *transfer, struct device *device, const struct transfer_request *request,
                    struct failure *failure);
/* Makes later work on `stream` follow the transfer, unless that has failed. The host waits only while the
 * side stream is full, or if the driver refuses. */
void transfer_guard(struct transfer *transfer, cu_stream stream);
/* Never blocks. True after a failure too, which transfer_wait reports. */
bool transfer_done(const struct transfer *transfer);
bool transfer_wait(struct transfer *transfer, struct failure *failure);
/* Waits first. */
void transfer_destroy(struct transfer *transfer);

#endif
