/* Checks a TFRecord record's two CRC-32C checksums, with the processor's CRC instruction. */
#include "read.h"

#ifdef __x86_64__
#include <nmmintrin.h>

#define USES_CRC __attribute__((target("sse4.2")))
#define HAS_CRC __builtin_cpu_supports("sse4.2")
#define add_word _mm_crc32_u64
#define add_byte _mm_crc32_u8
#else /* DALI runs only on x86-64 and 64-bit ARM. */
#include <arm_acle.h>
#include <sys/auxv.h>

#define USES_CRC __attribute__((target("+crc")))
#define HAS_CRC (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define add_word __crc32cd
#define add_byte __crc32cb
#endif

enum { LENGTH_BYTES = 8, HEADER_BYTES = 12, FOOTER_BYTES = 4, MIN_SPLIT_BYTES = 16384 };

/* CRCs are polynomials over GF(2), with the coefficient of x^0 in the highest bit. */
static const uint32_t POLYNOMIAL = 0x82F63B78, X_TO_THE_8 = 0x00800000, ONE = 0x80000000;

static uint32_t multiply(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a; a <<= 1) {
        product ^= b & -(a >> 31);
        b = b >> 1 ^ (POLYNOMIAL & -(b & 1));
    }
    return product;
}

/* The factor by which appending this many zero bytes multiplies a CRC. */
static uint32_t factor_for(size_t zero_bytes) {
    uint32_t factor = ONE;
    for (uint32_t power = X_TO_THE_8; zero_bytes; zero_bytes >>= 1, power = multiply(power, power))
        if (zero_bytes & 1) factor = multiply(factor, power);
    return factor;
}

static uint64_t word_at(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

USES_CRC static uint32_t masked_crc(Bytes rest) {
    uint64_t crc = UINT32_MAX;
    if (rest.size >= MIN_SPLIT_BYTES) {
        /* The instruction takes up to three cycles, so run it on three parts at once. */
        const size_t part = rest.size / 24 * 8;
        uint64_t second = 0, third = 0;
        for (const uint8_t *at = rest.data; at < rest.data + part; at += 8) {
            crc = add_word(crc, word_at(at));
            second = add_word(second, word_at(at + part));
            third = add_word(third, word_at(at + 2 * part));
        }
        const uint32_t factor = factor_for(part);
        crc = multiply(multiply(crc, factor) ^ second, factor) ^ third;
        rest = skip(rest, 3 * part);
    }
    for (; rest.size >= 8; rest = skip(rest, 8)) crc = add_word(crc, word_at(rest.data));
    for (; rest.size; rest = skip(rest, 1)) crc = add_byte(crc, *rest.data);
    const uint32_t result = ~(uint32_t)crc;
    return (result >> 15 | result << 17) + 0xA282EAD8;
}

bool verify_record(Bytes record, uint32_t checksum, Bytes *payload) {
    if (record.size < HEADER_BYTES + FOOTER_BYTES || !HAS_CRC) return false;
    *payload = (Bytes){record.data + HEADER_BYTES, record.size - HEADER_BYTES - FOOTER_BYTES};
    return word_at(record.data) == payload->size &&
           little32(record.data + LENGTH_BYTES) == masked_crc((Bytes){record.data, LENGTH_BYTES}) &&
           little32(payload->data + payload->size) == checksum && masked_crc(*payload) == checksum;
}
