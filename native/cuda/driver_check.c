/* Compiles only if driver.h agrees with the CUDA toolkit's header. Built by `make check`, never linked. */
#include <cuda.h>
#include <cudaTypedefs.h>

#include "driver.h"

#define TEXT(tokens) #tokens
#define EXPANDED(macro) TEXT(macro)
#define SAME_TYPE(a, b) _Static_assert(__builtin_types_compatible_p(a, b), #a)
#define EQUAL(a, b) _Static_assert((long)(a) == (long)(b), #a)

#define X(name, suffix, parameters)                        \
    SAME_TYPE(__typeof__(&name), cu_result(*) parameters); \
    _Static_assert(__builtin_strcmp(EXPANDED(name), #name suffix) == 0, "the symbol of " #name);
DRIVER_CALLS(X)

EQUAL(STREAM_NON_BLOCKING, CU_STREAM_NON_BLOCKING);
EQUAL(EVENT_BLOCKING_SYNC, CU_EVENT_BLOCKING_SYNC);
EQUAL(EVENT_DISABLE_TIMING, CU_EVENT_DISABLE_TIMING);
EQUAL(REGISTER_PORTABLE, CU_MEMHOSTREGISTER_PORTABLE);
EQUAL(HOST_POINTERS_WORK, CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM);
EQUAL(OUT_OF_MEMORY, CUDA_ERROR_OUT_OF_MEMORY);
EQUAL(CAPTURE_RELAXED, CU_STREAM_CAPTURE_MODE_RELAXED);

#if CUDA_VERSION >= 12080
SAME_TYPE(batch_12_call, PFN_cuMemcpyBatchAsync_v12080);
EQUAL(SOURCE_ORDER_STREAM, CU_MEMCPY_SRC_ACCESS_ORDER_STREAM);
EQUAL(COPY_BESIDE_COMPUTE, CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE);
EQUAL(sizeof(struct copy_attributes), sizeof(CUmemcpyAttributes));
EQUAL(offsetof(struct copy_attributes, source_order), offsetof(CUmemcpyAttributes, srcAccessOrder));
EQUAL(offsetof(struct copy_attributes, flags), offsetof(CUmemcpyAttributes, flags));
#endif
#if CUDA_VERSION >= 13000
SAME_TYPE(batch_13_call, PFN_cuMemcpyBatchAsync_v13000);
EQUAL(__builtin_strcmp(EXPANDED(cuMemcpyBatchAsync), BATCH_13_SYMBOL), 0);
#endif
