/* The part of the CUDA driver API that is used, loaded at run time so that one build works with and
 * without a GPU. driver_check.c proves these declarations against NVIDIA's header. */
#ifndef MITHRIL_CUDA_DRIVER_H
#define MITHRIL_CUDA_DRIVER_H

#include <stdbool.h>
#include <stddef.h>

typedef unsigned cu_result;
typedef unsigned long long cu_address;
typedef struct CUctx_st *cu_context;
typedef struct CUstream_st *cu_stream;
typedef struct CUevent_st *cu_event;
typedef struct CUmod_st *cu_module;
typedef struct CUfunc_st *cu_function;
typedef struct CUmemcpyAttributes_st *cu_attributes;

struct copy_attributes {
    unsigned source_order;
    int location_hints[4];
    unsigned flags;
};

enum {
    STREAM_NON_BLOCKING = 1,
    EVENT_BLOCKING_SYNC = 1,
    EVENT_DISABLE_TIMING = 2,
    REGISTER_PORTABLE = 1,
    CAPTURE_RELAXED = 2,
    SOURCE_ORDER_STREAM = 1,
    COPY_BESIDE_COMPUTE = 1,
    HOST_POINTERS_WORK = 91,
    OUT_OF_MEMORY = 2,
};

/* X(name, suffix of the exported symbol, parameters) */
#define DRIVER_CALLS(X)                                                                              \
    X(cuInit, "", (unsigned))                                                                        \
    X(cuGetErrorName, "", (cu_result, const char **))                                                \
    X(cuDeviceGet, "", (int *, int))                                                                 \
    X(cuDeviceGetAttribute, "", (int *, unsigned, int))                                              \
    X(cuDeviceGetPCIBusId, "", (char *, int, int))                                                   \
    X(cuDevicePrimaryCtxRetain, "", (cu_context *, int))                                             \
    X(cuDevicePrimaryCtxRelease, "_v2", (int))                                                       \
    X(cuCtxPushCurrent, "_v2", (cu_context))                                                         \
    X(cuCtxPopCurrent, "_v2", (cu_context *))                                                        \
    X(cuCtxGetStreamPriorityRange, "", (int *, int *))                                               \
    X(cuThreadExchangeStreamCaptureMode, "", (unsigned *))                                           \
    X(cuStreamCreateWithPriority, "", (cu_stream *, unsigned, int))                                  \
    X(cuStreamWaitEvent, "", (cu_stream, cu_event, unsigned))                                        \
    X(cuStreamSynchronize, "", (cu_stream))                                                          \
    X(cuStreamDestroy, "_v2", (cu_stream))                                                           \
    X(cuEventCreate, "", (cu_event *, unsigned))                                                     \
    X(cuEventRecord, "", (cu_event, cu_stream))                                                      \
    X(cuEventSynchronize, "", (cu_event))                                                            \
    X(cuEventDestroy, "_v2", (cu_event))                                                             \
    X(cuMemAlloc, "_v2", (cu_address *, size_t))                                                     \
    X(cuMemFree, "_v2", (cu_address))                                                                \
    X(cuMemHostRegister, "_v2", (void *, size_t, unsigned))                                          \
    X(cuMemHostUnregister, "", (void *))                                                             \
    X(cuMemcpyDtoHAsync, "_v2", (void *, cu_address, size_t, cu_stream))                             \
    X(cuMemcpyHtoDAsync, "_v2", (cu_address, const void *, size_t, cu_stream))                       \
    X(cuModuleLoadData, "", (cu_module *, const void *))                                             \
    X(cuModuleGetFunction, "", (cu_function *, cu_module, const char *))                             \
    X(cuModuleUnload, "", (cu_module))                                                               \
    X(cuLaunchKernel, "",                                                                            \
      (cu_function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, cu_stream, \
       void **, void **))

/* Batched copies came with CUDA 12.8 and lost a parameter in 13.0. Either may be missing. */
typedef cu_result (*batch_12_call)(cu_address *, cu_address *, size_t *, size_t, cu_attributes, size_t *,
                                   size_t, size_t *, cu_stream);
typedef cu_result (*batch_13_call)(cu_address *, cu_address *, size_t *, size_t, cu_attributes, size_t *,
                                   size_t, cu_stream);
#define BATCH_12_SYMBOL "cuMemcpyBatchAsync"
#define BATCH_13_SYMBOL "cuMemcpyBatchAsync_v2"

struct driver {
#define X(name, suffix, parameters) cu_result(*name) parameters;
    DRIVER_CALLS(X)
#undef X
    batch_12_call batch_12;
    batch_13_call batch_13;
};

/* The first thing that went wrong. With `code` 0, `what` says it all; otherwise it names a driver call. */
struct failure {
    const char *what;
    cu_result code;
};

static inline bool fail(struct failure *failure, const char *what, cu_result code) {
    if (!failure->what) *failure = (struct failure){what, code};
    return false;
}

static inline bool succeeded(struct failure *failure, const char *what, cu_result code) {
    return code == 0 || fail(failure, what, code);
}

/* Calls the driver through the `driver` in scope, noting an error in the `failure` in scope. */
#define TRY(name, ...) succeeded(failure, #name, driver->name(__VA_ARGS__))

bool driver_load(struct driver *driver, const char *library, struct failure *failure);

#endif
