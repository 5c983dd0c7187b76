/* Plain C, for any CPU and byte order. The CRC is slicing-by-8. */
#include "kernel.h"

#include <string.h>

#include "field.h"

#define POLYNOMIAL 0x82f63b78u
#define CACHED_BYTES 4096

static uint32_t table[8][256];

__attribute__((constructor)) static void fill_table(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t state = byte;
        for (int slice = 0; slice < 8; slice++) {
            for (int bit = 0; bit < 8; bit++) state = (state >> 1) ^ (state & 1 ? POLYNOMIAL : 0);
            table[slice][byte] = state;
        }
    }
}

static uint32_t crc(uint32_t state, const uint8_t *p, size_t nbytes) {
    for (; nbytes >= 8; p += 8, nbytes -= 8) {
        state = table[7][(state ^ p[0]) & 255] ^ table[6][((state >> 8) ^ p[1]) & 255] ^
                table[5][((state >> 16) ^ p[2]) & 255] ^ table[4][(state >> 24) ^ p[3]] ^ table[3][p[4]] ^
                table[2][p[5]] ^ table[1][p[6]] ^ table[0][p[7]];
    }
    for (; nbytes; p++, nbytes--) state = (state >> 8) ^ table[0][(state ^ *p) & 255];
    return state;
}

static uint32_t copy(uint32_t state, uint8_t *target, const uint8_t *source, size_t nbytes) {
    for (size_t done = 0; done < nbytes; done += CACHED_BYTES) {
        size_t n = nbytes - done < CACHED_BYTES ? nbytes - done : CACHED_BYTES;
        memcpy(target + done, source + done, n);
        state = crc(state, target + done, n);
    }
    return state;
}

static uint32_t copy_and_scan(uint32_t state, uint8_t *target, const uint8_t *source, size_t nbytes,
                              struct scan *scan) {
    for (size_t done = 0; done < nbytes; done += CACHED_BYTES) {
        size_t n = nbytes - done < CACHED_BYTES ? nbytes - done : CACHED_BYTES;
        const uint8_t *bytes = target ? memcpy(target + done, source + done, n) : source + done;
        state = crc(state, bytes, n);
        scan_words(scan, bytes, n);
    }
    return state;
}

static void move(uint8_t *target, const uint8_t *source, size_t nbytes) { memcpy(target, source, nbytes); }

static void add_scaled(uint8_t *restrict target, const uint8_t *restrict source, size_t nbytes,
                       uint8_t factor) {
    if (factor == 1) {
        for (size_t i = 0; i < nbytes; i++) target[i] ^= source[i];
        return;
    }
    uint8_t products[256];
    for (int byte = 0; byte < 256; byte++) products[byte] = field_multiply(factor, (uint8_t)byte);
    for (size_t i = 0; i < nbytes; i++) target[i] ^= products[source[i]];
}

static bool supported(void) { return true; }

const struct kernel kernel_portable = {"portable", supported, crc, copy, copy_and_scan, move, add_scaled};
