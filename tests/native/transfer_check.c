/* Races guards, gates, waits and new transfers against the feeder, on the driver double. For sanitizers. */
#include <assert.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/transfer.h"

enum { RUNS = 12, RUN_BYTES = 160 << 10, IMAGE_BYTES = RUNS * RUN_BYTES, ROUNDS = 40 };

static struct device device;
static uint8_t source[IMAGE_BYTES];
static void (*inject)(const char *call, long nth);

struct attempt {
    struct transfer transfer;
    struct device_run runs[RUNS];
    uint8_t image[IMAGE_BYTES];
    bool landed_right[RUNS];
};

static bool run_is_right(const struct attempt *attempt, int i) {
    const struct device_run *run = &attempt->runs[i];
    return !memcmp(attempt->image + run->position, source + run->position, (size_t)run->nbytes);
}

/* As the checksum threads do. */
static void *follow(void *argument) {
    struct attempt *attempt = argument;
    for (int i = 0; i < RUNS; i++) {
        attempt->transfer.gate.wait(&attempt->transfer.gate,
                                    attempt->runs[i].position + attempt->runs[i].nbytes);
        attempt->landed_right[i] = run_is_right(attempt, i);
    }
    return NULL;
}

static void *transfer_often(void *first_seed) {
    unsigned seed = (unsigned)(uintptr_t)first_seed;
    uintptr_t failures = 0;
    for (int round = 0; round < ROUNDS; round++) {
        struct attempt *attempt = calloc(1, sizeof *attempt);
        for (int i = 0; i < RUNS; i++)
            attempt->runs[i] =
                (struct device_run){(uint64_t)(source + i * RUN_BYTES), i * RUN_BYTES,
                                    rand_r(&seed) % 2 ? RUN_BYTES : 16 * (1 + rand_r(&seed) % 999)};
        const double rates[] = {0, 1e9, 1e18};
        const struct transfer_request request = {attempt->runs, RUNS,  attempt->image,    IMAGE_BYTES,
                                                 500 << 10,     false, rand_r(&seed) % 2, rates[round % 3]};
        const char *calls[] = {"cuEventRecord", "cuEventSynchronize", "cuStreamWaitEvent", "cuLaunchKernel"};
        if (round % 10 == 9) inject(calls[rand_r(&seed) % 4], 1 + rand_r(&seed) % 9);

        struct failure failure = {0};
        if (transfer_start(&attempt->transfer, &device, &request, &failure)) {
            pthread_t follower;
            pthread_create(&follower, NULL, follow, attempt);
            const int head_start = rand_r(&seed) % RUNS;
            attempt->transfer.gate.wait(&attempt->transfer.gate, head_start * RUN_BYTES);
            if (rand_r(&seed) % 2) transfer_guard(&attempt->transfer, NULL);
            const bool ok = transfer_wait(&attempt->transfer, &failure);
            pthread_join(follower, NULL);
            for (int i = 0; ok && i < RUNS; i++) assert(attempt->landed_right[i] && run_is_right(attempt, i));
        }
        failures += failure.what != NULL;
        transfer_destroy(&attempt->transfer);
        free(attempt);
    }
    return (void *)failures;
}

/* Takes the double's library and the kernel's PTX. */
int main(int argc, char **argv) {
    struct failure failure = {0};
    for (size_t i = 0; i < IMAGE_BYTES; i++) source[i] = (uint8_t)(1 + i % 251);
    assert(device_open(&device, argv[1], 0, &failure) &&
           device_prepare(&device, argv[2], 32 << 10, &failure));
    inject = dlsym(dlopen(argv[1], RTLD_NOW), "double_fail");
    pthread_t other;
    void *theirs;
    pthread_create(&other, NULL, transfer_often, (void *)1);
    const uintptr_t ours = (uintptr_t)transfer_often((void *)2);
    pthread_join(other, &theirs);
    assert(ours + (uintptr_t)theirs > 0 && ours + (uintptr_t)theirs < ROUNDS);
    device_close(&device);
}
