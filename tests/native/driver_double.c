/* A test double of the CUDA driver, whose work completes as late as the rules allow.
 *
 * Enqueueing does nothing. An operation runs only when the host synchronises with something that
 * follows it, so a missing wait gives wrong bytes every time instead of once in a while. "Device"
 * memory is ordinary memory, and the pack kernel runs from the source of the PTX.
 *
 * It has the limits that real drivers and cards are reported to have. Tests change them with double_set.
 *
 *   A stream holds STREAM_ENTRIES, each copy of a batch among them, and then blocks the host.
 *   PTX must be no newer than the driver, and for no newer a card than "capability".
 *   A copy may not leave a pinned range.
 *   "one connection": kernels of all streams run in the order of their launch.
 *   "full": nothing can be allocated or pinned.
 *   "seam": a batched copy stops short at this address, where one mapping ends and the next begins.
 *   "no bytes": copies and kernels move nothing, so that their memory need not exist.
 *   "pins allowed": off the main thread, a registration blocks once this many have been made. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "cuda/driver.h"
#include "cuda/pack.h"

enum {
    OK = 0,
    INVALID_VALUE = 1,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    NO_BINARY_FOR_GPU = 209,
    INVALID_PTX = 218,
    UNSUPPORTED_PTX_VERSION = 222,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    INJECTED = 999
};
enum { DEVICES = 2, MAX_PINS = 256, MAX_NAMES = 96, STREAM_ENTRIES = 1000 };

struct point {
    struct CUstream_st *stream;
    size_t ops;
};
struct op {
    struct point wait, last_kernel;
    void *to, *from;
    size_t nbytes;
    struct pack_launch *launch;
    unsigned rows, threads;
    void (*call)(void);
};
struct CUstream_st {
    cu_context context;
    struct op *ops;
    size_t count, done;
};
struct CUctx_st {
    struct CUstream_st legacy;
    struct point last_kernel;
};
struct CUevent_st {
    cu_context context;
    struct point point;
};
struct tally {
    char name[48];
    long calls, fail_at;
    bool ignored;
};

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP; /* For callbacks. */
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct CUctx_st contexts[DEVICES] = {{{.context = &contexts[0]}}, {{.context = &contexts[1]}}};
static struct {
    char *start;
    size_t nbytes;
} pins[MAX_PINS];
static struct tally tallies[MAX_NAMES];
static pid_t owner;
static bool held;
static pthread_t holder;
static __thread cu_context stack[8];
static __thread int depth;
static __thread unsigned capture_mode;

static struct tally *tally(const char *name) {
    struct tally *entry = tallies;
    while (*entry->name && strcmp(entry->name, name)) entry++;
    snprintf(entry->name, sizeof entry->name, "%s", name);
    return entry;
}

static bool is_holder(void) { return held && pthread_equal(holder, pthread_self()); }
static void unlock(int *unused) { pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&lock)
#define VALUE(name) (tally(name)->calls)
#define COUNT(name, change) (pthread_cond_broadcast(&changed), VALUE(name) += (change))
#define REQUIRE(condition, error) \
    if (!(condition)) return COUNT("misuse", 1), (error)
#define ENTER                                                                \
    if (owner && owner != getpid()) abort();                                 \
    LOCKED;                                                                  \
    struct tally *self = tally(__func__);                                    \
    COUNT("calls by the holder", is_holder());                               \
    if (++self->calls == self->fail_at) return COUNT("faults", 1), INJECTED; \
    if (self->ignored) return OK
#define ENTER_CONTEXT \
    ENTER;            \
    REQUIRE(depth, INVALID_CONTEXT)
#define CURRENT stack[depth - 1]
#define RESOLVE(stream)                     \
    if (!stream) stream = &CURRENT->legacy; \
    REQUIRE(stream->context == CURRENT, INVALID_HANDLE)

static void run_until(struct point point) {
    while (point.stream && point.stream->done < point.ops) {
        struct op op = point.stream->ops[point.stream->done++];
        run_until(op.wait);
        run_until(op.last_kernel);
        if (op.nbytes) COUNT("bytes copied", op.nbytes);
        if (op.call) op.call();
        if (!VALUE("no bytes")) {
            if (op.nbytes) memcpy(op.to, op.from, op.nbytes);
            for (unsigned row = 0; row < op.rows; row++)
                for (unsigned thread = 0; thread < op.threads; thread++)
                    pack_thread(op.launch, row, thread, op.threads);
        }
        free(op.launch);
    }
}

static void synchronize(struct point point) {
    if (is_holder()) {
        COUNT("waits by the holder", 1);
    } else if (held) {
        COUNT("waits by others", 1);
        while (held && !VALUE("passes")) pthread_cond_wait(&changed, &lock);
        if (held) COUNT("passes", -1);
    }
    run_until(point);
}

static void push(cu_stream stream, struct op op) {
    if (stream->count - stream->done >= STREAM_ENTRIES) {
        COUNT("full streams", 1);
        synchronize((struct point){stream, stream->done + 1});
    }
    if ((op.launch || op.call) && VALUE("one connection")) {
        op.last_kernel = stream->context->last_kernel;
        stream->context->last_kernel = (struct point){stream, stream->count + 1};
    }
    stream->ops = realloc(stream->ops, (stream->count + 1) * sizeof op);
    stream->ops[stream->count++] = op;
}

static cu_result check_copy(char *to, char *from, size_t nbytes) {
    bool pinned = false;
    for (int i = 0; i < MAX_PINS; i++) {
        char *start = pins[i].start, *stop = start + pins[i].nbytes, *ends[] = {to, from};
        for (int side = 0; side < 2; side++) {
            if (ends[side] + nbytes <= start || ends[side] >= stop) continue;
            REQUIRE(ends[side] >= start && ends[side] + nbytes <= stop, INVALID_VALUE);
            pinned = true;
        }
    }
    COUNT(pinned ? "pinned copies" : "pageable copies", 1);
    return OK;
}

static cu_result copy(cu_stream stream, void *to, void *from, size_t nbytes) {
    const cu_result result = check_copy(to, from, nbytes);
    if (result) return result;
    COUNT("bytes enqueued", nbytes);
    push(stream, (struct op){.to = to, .from = from, .nbytes = nbytes});
    return OK;
}

static cu_result batch(cu_address *to, cu_address *from, size_t *sizes, size_t count,
                       cu_attributes attributes, size_t *firsts, size_t attribute_count, cu_stream stream) {
    REQUIRE(stream && stream->context == CURRENT && count && attribute_count == 1 && firsts[0] == 0,
            INVALID_VALUE);
    REQUIRE(((struct copy_attributes *)attributes)->source_order == SOURCE_ORDER_STREAM, INVALID_VALUE);
    cu_result result = OK;
    const cu_address seam = VALUE("seam");
    /* Backwards, since a batch promises no order. */
    while (count-- && !result) {
        size_t nbytes = sizes[count];
        for (int side = 0; side < 2; side++) {
            const cu_address start = side ? to[count] : from[count];
            if (start < seam && seam < start + nbytes) nbytes = seam - start;
        }
        result = copy(stream, (void *)to[count], (void *)from[count], nbytes);
    }
    return result;
}

#if DRIVER_VERSION >= 12080
cu_result cuMemcpyBatchAsync(cu_address *to, cu_address *from, size_t *sizes, size_t count,
                             cu_attributes attributes, size_t *firsts, size_t attribute_count,
                             size_t *culprit, cu_stream stream) {
    ENTER_CONTEXT;
    *culprit = SIZE_MAX;
    return batch(to, from, sizes, count, attributes, firsts, attribute_count, stream);
}
#endif
#if DRIVER_VERSION >= 13000
cu_result cuMemcpyBatchAsync_v2(cu_address *to, cu_address *from, size_t *sizes, size_t count,
                                cu_attributes attributes, size_t *firsts, size_t attribute_count,
                                cu_stream stream) {
    ENTER_CONTEXT;
    return batch(to, from, sizes, count, attributes, firsts, attribute_count, stream);
}
#endif

cu_result cuInit(unsigned flags) {
    ENTER;
    owner = getpid();
    return OK;
}
cu_result cuGetErrorName(cu_result code, const char **name) {
    *name = "DOUBLE_ERROR";
    return OK;
}
cu_result cuDeviceGet(int *device, int ordinal) {
    ENTER;
    *device = ordinal;
    return ordinal < DEVICES ? OK : INVALID_DEVICE;
}
cu_result cuDeviceGetAttribute(int *value, unsigned attribute, int device) {
    ENTER;
    REQUIRE(attribute == HOST_POINTERS_WORK, INVALID_VALUE);
    *value = 1;
    return OK;
}
cu_result cuDeviceGetPCIBusId(char *id, int n, int device) {
    ENTER;
    snprintf(id, n, "0000:%02X:00.0", 0xA0 + device);
    return OK;
}
cu_result cuDevicePrimaryCtxRetain(cu_context *out, int device) {
    ENTER;
    COUNT("live", 1);
    *out = &contexts[device];
    return OK;
}
cu_result cuDevicePrimaryCtxRelease_v2(int device) {
    ENTER;
    COUNT("live", -1);
    return OK;
}
cu_result cuCtxPushCurrent_v2(cu_context context) {
    ENTER;
    COUNT("live", 1);
    stack[depth++] = context;
    return OK;
}
cu_result cuCtxPopCurrent_v2(cu_context *out) {
    ENTER_CONTEXT;
    COUNT("live", -1);
    *out = stack[--depth];
    return OK;
}
cu_result cuCtxGetStreamPriorityRange(int *low, int *high) {
    ENTER_CONTEXT;
    *low = 0;
    *high = -5;
    return OK;
}
cu_result cuMemAlloc_v2(cu_address *out, size_t n) {
    ENTER_CONTEXT;
    if (VALUE("full")) return COUNT("refusals", 1), OUT_OF_MEMORY;
    COUNT("live", 1);
    *out = (cu_address)memset(aligned_alloc(64, n), 0xEE, n);
    return OK;
}
cu_result cuMemFree_v2(cu_address address) {
    ENTER_CONTEXT;
    COUNT("live", -1);
    free((void *)address);
    return OK;
}
cu_result cuModuleLoadData(cu_module *out, const void *image) {
    ENTER_CONTEXT;
    const char *version = strstr(image, ".version "), *target = strstr(image, ".target sm_"),
               *parameter = strstr(image, PACK_KERNEL "_param_0[");
    if (!version || !target || !parameter) return INVALID_PTX;
    /* CUDA 12.0 came with PTX 8.0, and 13.0 with 9.0. */
    if (atof(strchr(version, ' ')) > DRIVER_VERSION / 1000 - 4) return UNSUPPORTED_PTX_VERSION;
    if (VALUE("capability") && atol(strchr(target, '_') + 1) > VALUE("capability")) return NO_BINARY_FOR_GPU;
    REQUIRE(atol(strchr(parameter, '[') + 1) == sizeof(struct pack_launch), INVALID_VALUE);
    COUNT("live", 1);
    *out = (cu_module)CURRENT;
    return OK;
}
cu_result cuModuleUnload(cu_module module) {
    ENTER_CONTEXT;
    COUNT("live", -1);
    return OK;
}
cu_result cuEventDestroy_v2(cu_event event) {
    ENTER;
    COUNT("live", -1);
    free(event);
    return OK;
}
cu_result cuStreamSynchronize(cu_stream stream) {
    ENTER;
    synchronize((struct point){stream, stream->count});
    return OK;
}

cu_result cuThreadExchangeStreamCaptureMode(unsigned *mode) {
    unsigned before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return OK;
}

cu_result cuModuleGetFunction(cu_function *out, cu_module module, const char *name) {
    ENTER_CONTEXT;
    REQUIRE(strcmp(name, "mithril_pack") == 0, NOT_FOUND);
    *out = (cu_function)module;
    return OK;
}

cu_result cuStreamCreateWithPriority(cu_stream *out, unsigned flags, int priority) {
    ENTER_CONTEXT;
    REQUIRE(flags == STREAM_NON_BLOCKING, INVALID_VALUE);
    COUNT("live", 1);
    (*out = calloc(1, sizeof **out))->context = CURRENT;
    return OK;
}

cu_result cuStreamDestroy_v2(cu_stream stream) {
    ENTER_CONTEXT;
    REQUIRE(stream->done == stream->count, INVALID_HANDLE); /* Legal in CUDA, but its buffers are gone. */
    COUNT("live", -1);
    return OK;
}

cu_result cuEventCreate(cu_event *out, unsigned flags) {
    ENTER_CONTEXT;
    COUNT("live", 1);
    (*out = calloc(1, sizeof **out))->context = CURRENT;
    return OK;
}

cu_result cuEventRecord(cu_event event, cu_stream stream) {
    ENTER_CONTEXT;
    RESOLVE(stream);
    REQUIRE(event->context == CURRENT, INVALID_HANDLE);
    push(stream, (struct op){0});
    event->point = (struct point){stream, stream->count};
    return OK;
}

cu_result cuStreamWaitEvent(cu_stream stream, cu_event event, unsigned flags) {
    ENTER_CONTEXT;
    RESOLVE(stream);
    push(stream, (struct op){.wait = event->point});
    return OK;
}

cu_result cuEventSynchronize(cu_event event) {
    ENTER;
    REQUIRE(capture_mode == CAPTURE_RELAXED, INVALID_VALUE);
    synchronize(event->point);
    return OK;
}

cu_result cuMemHostRegister_v2(void *memory, size_t nbytes, unsigned flags) {
    ENTER_CONTEXT;
    REQUIRE(nbytes && flags == REGISTER_PORTABLE, INVALID_VALUE);
    if (VALUE("full")) return COUNT("refusals", 1), OUT_OF_MEMORY;
    while (gettid() != getpid() && VALUE("pins allowed") && VALUE("pins") >= VALUE("pins allowed"))
        pthread_cond_wait(&changed, &lock);
    COUNT("pins", 1);
    COUNT(gettid() == getpid() ? "bytes pinned by the main thread" : "bytes pinned aside", nbytes);
    int vacant = 0;
    for (int i = 0; i < MAX_PINS; i++) {
        REQUIRE(pins[i].start + pins[i].nbytes <= (char *)memory || pins[i].start >= (char *)memory + nbytes,
                ALREADY_REGISTERED);
        if (!pins[i].nbytes) vacant = i;
    }
    pins[vacant].start = memory;
    pins[vacant].nbytes = nbytes;
    COUNT("live", 1);
    return OK;
}

cu_result cuMemHostUnregister(void *memory) {
    ENTER_CONTEXT;
    int i = 0;
    while (i < MAX_PINS && pins[i].start != memory) i++;
    REQUIRE(i < MAX_PINS, NOT_REGISTERED);
    memset(&pins[i], 0, sizeof *pins);
    COUNT("live", -1);
    return OK;
}

cu_result cuMemcpyDtoHAsync_v2(void *to, cu_address from, size_t nbytes, cu_stream stream) {
    ENTER_CONTEXT;
    RESOLVE(stream);
    return copy(stream, to, (void *)from, nbytes);
}

cu_result cuMemcpyHtoDAsync_v2(cu_address to, const void *from, size_t nbytes, cu_stream stream) {
    ENTER_CONTEXT;
    RESOLVE(stream);
    return copy(stream, (void *)to, (void *)from, nbytes);
}

cu_result cuLaunchKernel(cu_function function, unsigned x, unsigned y, unsigned z, unsigned block_x,
                         unsigned block_y, unsigned block_z, unsigned shared, cu_stream stream,
                         void **parameters, void **extra) {
    ENTER_CONTEXT;
    RESOLVE(stream);
    REQUIRE((cu_context)function == CURRENT && x && y && y <= PACK_MAX_PIECES && z * block_y * block_z == 1 &&
                block_x == PACK_BLOCK_THREADS,
            INVALID_VALUE);
    struct pack_launch *launch = memcpy(malloc(sizeof *launch), parameters[0], sizeof *launch);
    push(stream, (struct op){.launch = launch, .rows = y, .threads = x * block_x});
    return OK;
}

/* Controls, and what stands in for torch's own use of the driver. None of it is counted or can fail. */

long double_count(const char *name) {
    LOCKED;
    return tally(name)->calls;
}
void double_set(const char *name, long value) {
    LOCKED;
    COUNT(name, value - VALUE(name));
}
/* Blocks until the count is at least `value`, or a minute has passed. */
void double_await(const char *name, long value) {
    LOCKED;
    const struct timespec deadline = {time(NULL) + 60};
    while (VALUE(name) < value && !pthread_cond_timedwait(&changed, &lock, &deadline)) continue;
}
/* For a copy that torch makes. */
void double_check_copy(void *to, void *from, size_t nbytes) {
    LOCKED;
    check_copy(to, from, nbytes);
}
void double_fail(const char *name, long nth) {
    LOCKED;
    tally(name)->fail_at = tally(name)->calls + nth;
}
/* The call succeeds and does nothing, as if it were missing from the code under test. */
void double_ignore(const char *name, bool ignored) {
    LOCKED;
    tally(name)->ignored = ignored;
}
/* While held, only this thread can make the device advance. Others get as many waits as "passes" says. */
void double_hold(bool hold) {
    LOCKED;
    held = hold;
    holder = pthread_self();
    pthread_cond_broadcast(&changed);
}
void double_reset(void) {
    LOCKED;
    memset(tallies, 0, sizeof tallies);
}

static cu_stream on(int device, cu_stream stream) { return stream ? stream : &contexts[device].legacy; }
cu_stream double_stream(int device) {
    cu_stream s = calloc(1, sizeof *s);
    s->context = &contexts[device];
    return s;
}
void double_call(int device, cu_stream s, void (*call)(void)) {
    LOCKED;
    push(on(device, s), (struct op){.call = call});
}
size_t double_record(int device, cu_stream s) {
    LOCKED;
    return on(device, s)->count;
}
bool double_passed(int device, cu_stream s, size_t ops) {
    LOCKED;
    return on(device, s)->done >= ops;
}
void double_run(int device, cu_stream s, size_t ops) {
    LOCKED;
    run_until((struct point){on(device, s), ops});
}
void double_sync(int device, cu_stream s, size_t ops) {
    LOCKED;
    synchronize((struct point){on(device, s), ops});
}
void double_wait(int device, cu_stream s, cu_stream other, size_t ops) {
    LOCKED;
    push(on(device, s), (struct op){.wait = {on(device, other), ops}});
}
