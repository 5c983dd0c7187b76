#define _GNU_SOURCE
#include "transfer.h"

#include <signal.h>

#include "../blocks.h"

#define NS_PER_S 1000000000

/* All the static functions but `feed` and `await_position` are called with the device's lock. */

static bool has_more(const struct transfer *transfer) {
    return transfer->sender.has_next && !transfer->failure.what;
}

static void send_part(struct transfer *transfer, int64_t nbytes, bool gentle) {
    const struct driver *driver = &transfer->device->driver;
    struct failure *failure = &transfer->failure;
    struct mark *mark = &transfer->marks[transfer->mark_count];
    if (sender_send(&transfer->sender, nbytes, gentle, failure) &&
        (mark->event || TRY(cuEventCreate, &mark->event, EVENT_BLOCKING_SYNC | EVENT_DISABLE_TIMING)) &&
        TRY(cuEventRecord, mark->event, transfer->device->stream)) {
        mark->stop = transfer->sender.sent_stop;
        transfer->mark_count++;
    }
}

/* The stream must hold nothing of this transfer. */
static void send_gently(struct transfer *transfer) {
    const int64_t before_bytes = transfer->sender.sent_bytes;
    struct timespec *at = &transfer->next_part_at;
    transfer->mark_count = transfer->passed_count = 0;
    clock_gettime(CLOCK_MONOTONIC, at);
    send_part(transfer, (int64_t)transfer->device->staging_bytes, true);
    const double share_s = (double)(transfer->sender.sent_bytes - before_bytes) / transfer->bytes_per_s;
    const int64_t ns = at->tv_nsec + (int64_t)(share_s * NS_PER_S);
    *at = (struct timespec){at->tv_sec + ns / NS_PER_S, ns % NS_PER_S};
}

static void send_rest(struct transfer *transfer) {
    unsigned mode;
    if (!has_more(transfer)) return;
    if (device_enter(transfer->device, &mode, &transfer->failure)) {
        const int64_t rest_bytes = transfer->total_bytes - transfer->sender.sent_bytes;
        const int64_t nbytes = max(rest_bytes / (MAX_MARKS - 2), (int64_t)transfer->device->staging_bytes);
        while (has_more(transfer))
            send_part(transfer, transfer->mark_count < MAX_MARKS - 1 ? nbytes : INT64_MAX, false);
        device_leave(transfer->device, mode);
    }
    pthread_cond_signal(&transfer->hurried);
}

static bool follow(const struct device *device, cu_stream stream, struct failure *failure) {
    const struct driver *driver = &device->driver;
    cu_event event;
    if (!TRY(cuEventCreate, &event, EVENT_DISABLE_TIMING)) return false;
    bool ok = TRY(cuEventRecord, event, stream) && TRY(cuStreamWaitEvent, device->stream, event, 0);
    driver->cuEventDestroy(event); /* The driver keeps it for as long as the wait needs it. */
    return ok;
}

static void announce(struct transfer *transfer, int64_t stop) {
    transfer->landed_stop = stop;
    pthread_cond_broadcast(&transfer->landed);
}

static void await_mark(struct transfer *transfer) {
    struct device *device = transfer->device;
    const struct mark mark = transfer->marks[transfer->passed_count++];
    pthread_mutex_unlock(&device->lock);
    const cu_result result = device->driver.cuEventSynchronize(mark.event);
    pthread_mutex_lock(&device->lock);
    if (succeeded(&transfer->failure, "cuEventSynchronize", result)) announce(transfer, mark.stop);
}

static void finish(struct transfer *transfer) {
    struct device *device = transfer->device;
    if (transfer->failure.what) {
        /* The snapshot is lost, but its copies must not go on into memory that is about to be reused. */
        pthread_mutex_unlock(&device->lock);
        device->driver.cuStreamSynchronize(device->stream);
        pthread_mutex_lock(&device->lock);
    }
    for (size_t i = 0; i < MAX_MARKS && transfer->marks[i].event; i++)
        device->driver.cuEventDestroy(transfer->marks[i].event);
    if (device->newest == transfer) device->newest = NULL;
}

static void *feed(void *argument) {
    struct transfer *transfer = argument;
    struct device *device = transfer->device;
    unsigned mode;
    pthread_setname_np(pthread_self(), "mithril-feed");
    pthread_mutex_lock(&device->lock);
    const bool entered = device_enter(device, &mode, &transfer->failure);
    for (bool due = false; !transfer->failure.what;) {
        if (transfer->passed_count < transfer->mark_count) {
            await_mark(transfer);
            due = false;
        } else if (!transfer->sender.has_next) {
            break;
        } else if (due) {
            send_gently(transfer);
        } else {
            due = pthread_cond_timedwait(&transfer->hurried, &device->lock, &transfer->next_part_at) != 0;
        }
    }
    finish(transfer);
    if (entered) device_leave(device, mode);
    announce(transfer, INT64_MAX);
    pthread_mutex_unlock(&device->lock);
    return NULL;
}

static void start_feeder(struct transfer *transfer) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    transfer->has_feeder = pthread_create(&transfer->feeder, NULL, feed, transfer) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!transfer->has_feeder) fail(&transfer->failure, "no thread can be started", 0);
}

static void await_position(struct gate *gate, int64_t stop) {
    struct transfer *transfer = (struct transfer *)gate;
    if (transfer->landed_stop >= stop) return;
    pthread_mutex_lock(&transfer->device->lock);
    while (transfer->landed_stop < stop) pthread_cond_wait(&transfer->landed, &transfer->device->lock);
    pthread_mutex_unlock(&transfer->device->lock);
}

bool transfer_start(struct transfer *transfer, struct device *device, const struct transfer_request *request,
                    struct failure *failure) {
    transfer->gate.wait = await_position;
    transfer->device = device;
    transfer->bytes_per_s = request->bytes_per_s;
    transfer->sender = (struct sender){
        .device = device,
        .schedule = {.runs = request->runs,
                     .run_count = request->run_count,
                     .staging = device->staging,
                     .staging_bytes = (int64_t)device->staging_bytes,
                     .upload = request->upload},
        .memory = request->memory,
        .pin_bytes = request->pin_bytes,
        .batched = request->batched,
    };
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&transfer->hurried, &monotonic);
    pthread_cond_init(&transfer->landed, NULL);
    pthread_condattr_destroy(&monotonic);

    if (!device->staging_bytes) return fail(failure, "the device is not prepared for transfers", 0);
    if (request->pin_bytes < 1 || !(request->bytes_per_s == 0 || request->bytes_per_s >= 1))
        return fail(failure, "the size of a pinned part and the rate must be at least 1", 0);
    const char *problem = schedule_check(&transfer->sender.schedule, request->memory_bytes);
    if (problem) return fail(failure, problem, 0);
    for (size_t i = 0; i < request->run_count; i++) transfer->total_bytes += request->runs[i].nbytes;
    sender_begin(&transfer->sender);

    unsigned mode;
    if (!device_enter(device, &mode, failure)) return false;
    pthread_mutex_lock(&device->lock);
    /* Transfers share the staging buffer, so they must not interleave. */
    if (device->newest) send_rest(device->newest);
    device->newest = transfer;
    if (follow(device, request->after, &transfer->failure)) {
        if (request->bytes_per_s > 0)
            send_gently(transfer);
        else
            send_rest(transfer);
    }
    if (!transfer->failure.what) start_feeder(transfer);
    if (!transfer->has_feeder) finish(transfer);
    *failure = transfer->failure;
    pthread_mutex_unlock(&device->lock);
    device_leave(device, mode);
    return !failure->what;
}

void transfer_guard(struct transfer *transfer, cu_stream stream) {
    struct device *device = transfer->device;
    const struct driver *driver = &device->driver;
    struct failure problem = {0}, *failure = &problem;
    unsigned mode;
    if (transfer_done(transfer)) return;
    pthread_mutex_lock(&device->lock);
    send_rest(transfer);
    if (!transfer_done(transfer) && !transfer->failure.what && transfer->mark_count &&
        device_enter(device, &mode, failure)) {
        TRY(cuStreamWaitEvent, stream, transfer->marks[transfer->mark_count - 1].event, 0);
        device_leave(device, mode);
    }
    pthread_mutex_unlock(&device->lock);
    if (problem.what) await_position(&transfer->gate, INT64_MAX);
}

bool transfer_done(const struct transfer *transfer) { return transfer->landed_stop == INT64_MAX; }

bool transfer_wait(struct transfer *transfer, struct failure *failure) {
    if (!transfer_done(transfer)) {
        pthread_mutex_lock(&transfer->device->lock);
        send_rest(transfer);
        pthread_mutex_unlock(&transfer->device->lock);
        await_position(&transfer->gate, INT64_MAX);
    }
    *failure = transfer->failure;
    return !failure->what;
}

void transfer_destroy(struct transfer *transfer) {
    if (transfer->has_feeder) {
        transfer_wait(transfer, &(struct failure){0});
        pthread_join(transfer->feeder, NULL);
    }
    if (transfer->device) {
        pthread_cond_destroy(&transfer->hurried);
        pthread_cond_destroy(&transfer->landed);
    }
}
