#include "device.h"

#include "pack.h"

bool device_enter(const struct device *device, unsigned *capture_mode, struct failure *failure) {
    const struct driver *driver = &device->driver;
    if (!TRY(cuCtxPushCurrent, device->context)) return false;
    /* Otherwise a wait on one of our threads would break a CUDA graph that the trainer is capturing. */
    *capture_mode = CAPTURE_RELAXED;
    if (TRY(cuThreadExchangeStreamCaptureMode, capture_mode)) return true;
    driver->cuCtxPopCurrent(&(cu_context){0});
    return false;
}

void device_leave(const struct device *device, unsigned capture_mode) {
    device->driver.cuThreadExchangeStreamCaptureMode(&capture_mode);
    device->driver.cuCtxPopCurrent(&(cu_context){0});
}

bool device_open(struct device *device, const char *library, int ordinal, struct failure *failure) {
    const struct driver *driver = &device->driver;
    pthread_mutex_init(&device->lock, NULL);
    return driver_load(&device->driver, library, failure) && TRY(cuDeviceGet, &device->handle, ordinal) &&
           TRY(cuDeviceGetPCIBusId, device->bus_id, sizeof device->bus_id - 1, device->handle) &&
           TRY(cuDevicePrimaryCtxRetain, &device->context, device->handle);
}

bool device_can_batch(const struct device *device) {
    const struct driver *driver = &device->driver;
    /* A batch takes host addresses as the device's own. Where they are not (WSL2), it faults the context
     * for good, so that no self-check can find this out and then fall back. */
    int same = 0;
    return (driver->batch_12 || driver->batch_13) &&
           !driver->cuDeviceGetAttribute(&same, HOST_POINTERS_WORK, device->handle) && same;
}

bool device_prepare(struct device *device, const void *image, size_t staging_bytes, struct failure *failure) {
    const struct driver *driver = &device->driver;
    unsigned mode;
    int lowest, highest;
    if (!device_enter(device, &mode, failure)) return false;
    /* The copies queue behind the pack kernel, so it should get the next free multiprocessor. */
    bool ok = TRY(cuCtxGetStreamPriorityRange, &lowest, &highest) &&
              TRY(cuStreamCreateWithPriority, &device->stream, STREAM_NON_BLOCKING, highest) &&
              TRY(cuModuleLoadData, &device->module, image) &&
              TRY(cuModuleGetFunction, &device->pack, device->module, PACK_KERNEL) &&
              TRY(cuMemAlloc, &device->staging, staging_bytes);
    if (ok) device->staging_bytes = staging_bytes;
    device_leave(device, mode);
    return ok;
}

void device_close(struct device *device) {
    const struct driver *driver = &device->driver;
    unsigned mode;
    if (!device->context) return;
    if (device_enter(device, &mode, &(struct failure){0})) {
        if (device->staging) driver->cuMemFree(device->staging);
        if (device->module) driver->cuModuleUnload(device->module);
        if (device->stream) driver->cuStreamDestroy(device->stream);
        device_leave(device, mode);
    }
    driver->cuDevicePrimaryCtxRelease(device->handle);
}

bool device_pin(const struct device *device, void *memory, size_t nbytes, struct failure *failure) {
    const struct driver *driver = &device->driver;
    unsigned mode;
    if (!device_enter(device, &mode, failure)) return false;
    bool ok = TRY(cuMemHostRegister, memory, nbytes, REGISTER_PORTABLE);
    device_leave(device, mode);
    return ok;
}

void device_unpin(const struct device *device, void *memory) {
    unsigned mode;
    if (!device_enter(device, &mode, &(struct failure){0})) return;
    device->driver.cuMemHostUnregister(memory);
    device_leave(device, mode);
}
