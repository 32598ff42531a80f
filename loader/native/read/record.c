/* Reads a TFRecord record, and checks its CRC-32C checksums with the CRC instruction. */
#include "read.h"

#ifdef __x86_64__
#include <immintrin.h>

#define USES_CRC __attribute__((target("sse4.2,pclmul")))
#define HAS_CRC (__builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("pclmul"))
#define add_word _mm_crc32_u64
#define add_byte _mm_crc32_u8
#define store_uncached _mm_stream_si128
#define finish_stores _mm_sfence
enum { FOLDED_PARTS = 4, MAX_STAGED_BYTES = 256 << 10 };
#else /* DALI runs only on x86-64 and 64-bit ARM. */
#include <arm_acle.h>
#include <sys/auxv.h>

#define USES_CRC __attribute__((target("+crc")))
#define HAS_CRC (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define add_word __crc32cd
#define add_byte __crc32cb
#define store_uncached(to, lane) (*(to) = (lane))
#define finish_stores()
enum { FOLDED_PARTS = 0, MAX_STAGED_BYTES = 0 };
#endif

enum { LENGTH_BYTES = 8, HEADER_BYTES = 12, FOOTER_BYTES = 4, MIN_SPLIT_BYTES = 16384 };
enum { PARTS = 3 + FOLDED_PARTS, STEP_BYTES = 16 };

typedef long long Lane __attribute__((vector_size(STEP_BYTES)));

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

/* Replaces the 64 bytes in `lanes`, followed by the 64 `next` bytes, by 64 with the same CRC. */
USES_CRC static inline void fold(Lane *lanes, const uint8_t *next) {
#ifdef __x86_64__
    /* x^543 and x^479 modulo the polynomial move a lane's two halves forward by 512 bits. */
    const Lane factors = {0x740EEF02, 0x9E4ADDF8};
    for (int lane = 0; lane < FOLDED_PARTS; lane++)
        lanes[lane] = _mm_clmulepi64_si128(lanes[lane], factors, 0x00) ^
                      _mm_clmulepi64_si128(lanes[lane], factors, 0x11) ^
                      _mm_loadu_si128((const __m128i *)next + lane);
#endif
}

/* The CRC of PARTS consecutive parts of `part` bytes each. Copies them too, unless `to` is NULL.
 *
 * The CRC instruction takes up to three cycles, so it runs on three parts at once. Meanwhile
 * carry-less multiplication, which is faster on older AMD processors, folds the other parts. */
USES_CRC static uint32_t crc_of_parts(const uint8_t *data, size_t part, Lane *to) {
    uint64_t first = UINT32_MAX, second = 0, third = 0, folded = 0;
    Lane lanes[4] = {0};
    for (size_t done = 0; done < part; done += STEP_BYTES) {
        for (int step = 0; to && step < PARTS; step++) {
            Lane lane;
            memcpy(&lane, data + PARTS * done + step * STEP_BYTES, STEP_BYTES);
            store_uncached(to++, lane);
        }
        fold(lanes, data + 3 * part + FOLDED_PARTS * done);
        for (int word = 0; word < STEP_BYTES; word += 8) {
            first = add_word(first, word_at(data + done + word));
            second = add_word(second, word_at(data + part + done + word));
            third = add_word(third, word_at(data + 2 * part + done + word));
        }
    }
    const uint32_t factor = factor_for(part);
    uint32_t crc = multiply(multiply(first, factor) ^ second, factor) ^ third;
    for (int lane = 0; lane < FOLDED_PARTS; lane++) {
        crc = multiply(crc, factor);
        folded = add_word(add_word(folded, lanes[lane][0]), lanes[lane][1]);
    }
    return crc ^ folded;
}

/* Also copies the bytes, unless `to` is NULL. It must be a multiple of STEP_BYTES. */
USES_CRC static uint32_t masked_crc(Bytes rest, uint8_t *to) {
    uint64_t crc = UINT32_MAX;
    if (rest.size >= MIN_SPLIT_BYTES) {
        const size_t part = rest.size / (PARTS * STEP_BYTES) * STEP_BYTES;
        crc = crc_of_parts(rest.data, part, (Lane *)to);
        finish_stores();
        rest = skip(rest, PARTS * part);
        if (to) to += PARTS * part;
    }
    if (to) memcpy(to, rest.data, rest.size);
    for (; rest.size >= 8; rest = skip(rest, 8)) crc = add_word(crc, word_at(rest.data));
    for (; rest.size; rest = skip(rest, 1)) crc = add_byte(crc, *rest.data);
    const uint32_t result = ~(uint32_t)crc;
    return (result >> 15 | result << 17) + 0xA282EAD8;
}

bool read_record(int fd, Extent extent, uint8_t *to, Bytes *payload) {
    const size_t size = (size_t)extent.length;
    if (size < HEADER_BYTES + FOOTER_BYTES || !HAS_CRC) return false;
    /* The kernel's copy fetches each line of its target from memory before it overwrites it. So a
     * record that fits the core's cache is read there, and stored without that fetch while its CRC
     * is computed. That saves a sixth of the time when all cores read. */
    uint8_t staging[MAX_STAGED_BYTES + CACHE_LINE];
    const bool is_staged = size <= MAX_STAGED_BYTES;
    uint8_t *record = aligned_like(is_staged ? staging : to, extent.offset);
    if (!read_exactly(fd, record, size, extent.offset)) return false;
    const Bytes found = {record + HEADER_BYTES, size - HEADER_BYTES - FOOTER_BYTES};
    uint8_t *copy = is_staged ? aligned_like(to, 0) : NULL;
    *payload = (Bytes){copy ? copy : found.data, found.size};
    return word_at(record) == found.size &&
           little32(record + LENGTH_BYTES) == masked_crc((Bytes){record, LENGTH_BYTES}, NULL) &&
           little32(found.data + found.size) == extent.checksum &&
           masked_crc(found, copy) == extent.checksum;
}
