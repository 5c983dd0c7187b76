/* Products in GF(2^8), the field of Reed-Solomon parity. Addition there is XOR. */
#ifndef MITHRIL_FIELD_H
#define MITHRIL_FIELD_H

#include <stdint.h>

#define FIELD_POLYNOMIAL 0x11d

static inline uint8_t field_multiply(uint8_t a, uint8_t b) {
    uint8_t product = 0;
    for (int bit = 0; bit < 8; bit++) {
        if (b >> bit & 1) product ^= a;
        a = (uint8_t)((a << 1) ^ (a & 0x80 ? FIELD_POLYNOMIAL : 0));
    }
    return product;
}

#endif
