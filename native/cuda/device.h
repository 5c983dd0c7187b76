/* One GPU: torch's context on it, a side stream, the staging buffer and the pack kernel. */
#ifndef MITHRIL_CUDA_DEVICE_H
#define MITHRIL_CUDA_DEVICE_H

#include <pthread.h>

#include "driver.h"

struct device {
    struct driver driver;
    int handle;
    cu_context context;
    char bus_id[32];

    cu_stream stream;
    cu_module module;
    cu_function pack;
    cu_address staging;
    size_t staging_bytes;

    pthread_mutex_t lock;    /* Over the stream, and the progress of every transfer on it. */
    struct transfer *newest; /* Until it is over. Only this one can have anything left to send. */
};

/* `device` starts zeroed. Whatever these return, end with device_close. */
bool device_open(struct device *device, const char *library, int ordinal, struct failure *failure);
bool device_can_batch(const struct device *device);
/* Adds what transfers need; pinning works without it. `image` is the kernel's PTX, ending in a zero. */
bool device_prepare(struct device *device, const void *image, size_t staging_bytes, struct failure *failure);
void device_close(struct device *device);

/* Bracket driver calls, on any thread. The thread's own context is back in place afterwards. */
bool device_enter(const struct device *device, unsigned *capture_mode, struct failure *failure);
void device_leave(const struct device *device, unsigned capture_mode);

bool device_pin(const struct device *device, void *memory, size_t nbytes, struct failure *failure);
void device_unpin(const struct device *device, void *memory);

#endif
