/* The parity loop of every vector kernel: target ^= factor * source in GF(2^8).
 *
 * A byte is the sum of its two nibbles, so its product is the sum of theirs. The 16 products that a nibble
 * can have fill one 128-bit lane, in which a byte shuffle looks up a whole vector of nibbles at once.
 *
 * The including file defines TARGET, the type `vector`, load, repeat (16 bytes into every lane) and look_up
 * (the shuffle), and includes kernel_fold.h first.
 */
#include <string.h>

#include "field.h"
#include "kernel.h"

struct nibble_products {
    uint8_t low[16], high[16];
};

INLINE void add_bytes(uint8_t *target, const uint8_t *source, size_t nbytes,
                      const struct nibble_products *products) {
    for (size_t i = 0; i < nbytes; i++)
        target[i] ^= products->low[source[i] & 15] ^ products->high[source[i] >> 4];
}

/* `nbytes` is a whole number of lines. Without `scale`, the factor is 1. */
INLINE void add_lines(bool scale, uint8_t *target, const uint8_t *source, size_t nbytes,
                      const struct nibble_products *products) {
    const vector low = repeat(products->low), high = repeat(products->high);
    const vector nibbles = (vector){0} + 0x0f0f0f0f0f0f0f0f;
    for (size_t line = 0; line < nbytes; line += LINE_BYTES) {
        prefetch(target, line + PAGE_BYTES);
        UNROLL
        for (size_t i = 0; i < LINE_VECTORS; i++) {
            const size_t at = line + i * sizeof(vector);
            vector value = load(source + at);
            if (scale)
                value = look_up(low, value & nibbles) ^ look_up(high, (vector)((words)value >> 4) & nibbles);
            value ^= load(target + at);
            memcpy(target + at, &value, sizeof value);
        }
    }
}

static TARGET void add_scaled(uint8_t *target, const uint8_t *source, size_t nbytes, uint8_t factor) {
    struct nibble_products products;
    for (int nibble = 0; nibble < 16; nibble++) {
        products.low[nibble] = field_multiply(factor, (uint8_t)nibble);
        products.high[nibble] = field_multiply(factor, (uint8_t)(nibble << 4));
    }
    size_t head = -(uintptr_t)target % LINE_BYTES;
    if (head > nbytes) head = nbytes;
    size_t tail = (nbytes - head) % LINE_BYTES, body = nbytes - head - tail;
    add_bytes(target, source, head, &products);
    if (factor == 1)
        add_lines(false, target + head, source + head, body, &products);
    else
        add_lines(true, target + head, source + head, body, &products);
    add_bytes(target + head + body, source + head + body, tail, &products);
}
