/* Puts a schedule's actions on a device's side stream, a part at a time. */
#ifndef MITHRIL_CUDA_SENDER_H
#define MITHRIL_CUDA_SENDER_H

#include "device.h"
#include "schedule.h"

struct sender {
    const struct device *device;
    struct schedule schedule;
    uint8_t *memory;
    int64_t pin_bytes; /* The memory is pinned in parts of this size, and no copy may span two. */
    bool batched;

    bool has_next;
    struct action next;
    int64_t sent_bytes;
    int64_t sent_stop; /* In a download, every byte before this position has been sent. */
};

/* Call once, with the fields before `has_next` set and the others zeroed. */
void sender_begin(struct sender *sender);
/* Sends actions until `nbytes` have been copied. A `gentle` part may end sooner: it never fills the
 * stream, and none of its kernels waits for a copy. Call with the device entered and locked. */
bool sender_send(struct sender *sender, int64_t nbytes, bool gentle, struct failure *failure);

#endif
