/* SSE4.2 with PCLMULQDQ: Westmere and later. */
#include "kernel.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define TARGET __attribute__((target("sse4.2,pclmul")))
#define WAYS 8
#define STEP_KEYS KEYS_128
#define VECTOR_KEYS KEYS_16
#define crc_word(state, word) ((uint32_t)_mm_crc32_u64(state, word))
#define crc_byte _mm_crc32_u8

typedef __m128i vector;

static inline TARGET vector load(const uint8_t *p) { return _mm_loadu_si128((const void *)p); }

static inline TARGET void stream(uint8_t *p, vector value) { _mm_stream_si128((void *)p, value); }

static inline TARGET vector keys(uint32_t low, uint32_t high) { return _mm_set_epi64x(high, low); }

static inline TARGET vector fold(vector sum, vector by, vector next) {
    return _mm_clmulepi64_si128(sum, by, 0x00) ^ _mm_clmulepi64_si128(sum, by, 0x11) ^ next;
}

static inline TARGET vector xor_state(vector value, uint32_t state) { return value ^ (vector){state}; }

static inline TARGET vector repeat(const uint8_t *p) { return load(p); }

static inline TARGET vector look_up(vector table, vector indexes) { return _mm_shuffle_epi8(table, indexes); }

#include "kernel_fold.h"
#include "kernel_scale.h"

static bool supported(void) { return __builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("pclmul"); }

const struct kernel kernel_sse42 = {"sse42", supported, crc, copy, copy_and_scan, move, add_scaled};
#endif
