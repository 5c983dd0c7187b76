/* Finds NaN and infinity with integer arithmetic, in the same way for every floating type.
 *
 * Without its sign, a float's bits grow with its value, and infinity and then NaN come last. So one addition
 * tells whether it has reached a limit: the sum carries into the place of the sign. No carry goes further, so
 * a 64-bit word, or a vector of them, tests all the floats in it at once. */
#ifndef MITHRIL_SCAN_H
#define MITHRIL_SCAN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* What to look for. Both fields are int64, so NumPy can fill a table. */
struct limit {
    int64_t item_bytes; /* Of one float. 0: nothing. */
    /* The least faulty bits, without the sign. Some 8-bit types have one NaN, which has the top bit set:
     * for those it is that byte. */
    int64_t least;
};

struct scan {
    uint64_t magnitudes, bias; /* Repeated for each float of a word. */
    uint64_t sums;             /* All of them so far, ORed together. */
};

static inline bool limit_is_one_byte(struct limit limit) {
    return limit.item_bytes == 1 && limit.least > INT8_MAX;
}

static inline bool limit_is_valid(struct limit limit) {
    switch (limit.item_bytes) {
    case 0: return true;
    case 1: return limit.least > 0 && limit.least <= UINT8_MAX;
    case 2: return limit.least > 0 && limit.least <= INT16_MAX;
    case 4: return limit.least > 0 && limit.least <= INT32_MAX;
    case 8: return limit.least > 0;
    default: return false;
    }
}

static inline struct scan scan_for(struct limit limit) {
    static const uint64_t ones[] = {
        [1] = 0x0101010101010101, [2] = 0x0001000100010001, [4] = 0x100000001, [8] = 1};
    const uint64_t each = ones[limit.item_bytes], sign = (uint64_t)1 << (8 * limit.item_bytes - 1);
    return (struct scan){each * (sign - 1), each * (sign - (uint64_t)limit.least), 0};
}

/* `source` starts on a float. */
static inline void scan_words(struct scan *scan, const uint8_t *source, size_t nbytes) {
    uint64_t word, sums = 0;
    for (; nbytes >= 8; source += 8, nbytes -= 8) {
        memcpy(&word, source, 8);
        sums |= (word & scan->magnitudes) + scan->bias;
    }
    if (nbytes) {
        word = 0;
        memcpy(&word, source, nbytes);
        sums |= (word & scan->magnitudes) + scan->bias;
    }
    scan->sums |= sums;
}

static inline bool scan_found(const struct scan *scan) { return scan->sums & ~scan->magnitudes; }

/* A pass of its own. The kernels make the same test while they copy. */
static inline bool limit_is_reached(struct limit limit, const uint8_t *source, size_t nbytes) {
    if (!limit.item_bytes || !nbytes) return false;
    if (limit_is_one_byte(limit)) return memchr(source, (int)limit.least, nbytes);
    struct scan scan = scan_for(limit);
    scan_words(&scan, source, nbytes);
    return scan_found(&scan);
}

#endif
