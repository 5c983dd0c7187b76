/* ARMv8 with the CRC and PMULL extensions: Grace, Graviton, Ampere. */
#include "kernel.h"

#if defined(__aarch64__)
#include <arm_acle.h>
#include <arm_neon.h>
#include <sys/auxv.h>

#if defined(__clang__)
#define TARGET __attribute__((target("crc,aes")))
#else
#define TARGET __attribute__((target("+crc+crypto")))
#endif
#define WAYS 8
#define STEP_KEYS KEYS_128
#define VECTOR_KEYS KEYS_16
#define crc_word __crc32cd
#define crc_byte __crc32cb

typedef uint64x2_t vector;

static inline TARGET vector load(const uint8_t *p) { return vreinterpretq_u64_u8(vld1q_u8(p)); }

/* Neoverse cores notice a run of whole-line stores and stream it without being told. */
static inline TARGET void stream(uint8_t *p, vector value) { vst1q_u8(p, vreinterpretq_u8_u64(value)); }

static inline TARGET vector keys(uint32_t low, uint32_t high) { return (vector){low, high}; }

static inline TARGET vector fold(vector sum, vector by, vector next) {
    poly64x2_t a = vreinterpretq_p64_u64(sum), b = vreinterpretq_p64_u64(by);
    vector low = vreinterpretq_u64_p128(vmull_p64(vgetq_lane_p64(a, 0), vgetq_lane_p64(b, 0)));
    return low ^ vreinterpretq_u64_p128(vmull_high_p64(a, b)) ^ next;
}

static inline TARGET vector xor_state(vector value, uint32_t state) { return value ^ (vector){state, 0}; }

static inline TARGET vector repeat(const uint8_t *p) { return load(p); }

static inline TARGET vector look_up(vector table, vector indexes) {
    return vreinterpretq_u64_u8(vqtbl1q_u8(vreinterpretq_u8_u64(table), vreinterpretq_u8_u64(indexes)));
}

#include "kernel_fold.h"
#include "kernel_scale.h"

static bool supported(void) {
    const unsigned long needed = HWCAP_CRC32 | HWCAP_PMULL;
    return (getauxval(AT_HWCAP) & needed) == needed;
}

const struct kernel kernel_armv8 = {"armv8", supported, crc, copy, copy_and_scan, move, add_scaled};
#endif
