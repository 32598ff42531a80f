/* Reads a TFRecord record, and checks its CRC-32C checksums. */
#include "read.h"

#ifdef __x86_64__
#include <immintrin.h>

#define USES_CRC __attribute__((target("sse4.2")))
#define HAS_CRC __builtin_cpu_supports("sse4.2")
#define add_word _mm_crc32_u64
#define add_byte _mm_crc32_u8
#define store_uncached _mm_stream_si128
#define finish_stores _mm_sfence
#else /* DALI runs only on x86-64 and 64-bit ARM. */
#include <arm_acle.h>
#include <sys/auxv.h>

#define USES_CRC __attribute__((target("+crc")))
#define HAS_CRC (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define add_word __crc32cd
#define add_byte __crc32cb
#define store_uncached(to, lane) (*(to) = (lane))
#define finish_stores()
#endif

enum { LENGTH_BYTES = 8, HEADER_BYTES = 12, FOOTER_BYTES = 4, PIECE_BYTES = 256 << 10 };

/* x^5275 + x^4508 + x^2751 + 1 is a multiple of the CRC's polynomial. So a CRC stays the same if a
 * byte is replaced by 0, and XORed into the bytes that follow it at these three distances. */
enum { FAR = 5275, MIDDLE = FAR - 2751, NEAR = FAR - 4508 };

typedef long long Lane __attribute__((vector_size(16)));

static inline Lane lane_at(const uint8_t *at) {
    Lane lane;
    memcpy(&lane, at, sizeof lane);
    return lane;
}

static inline uint64_t word_at(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

static inline Lane carried_to(const uint8_t *at) {
    return lane_at(at - NEAR) ^ lane_at(at - MIDDLE) ^ lane_at(at - FAR);
}

USES_CRC static uint32_t add_bytes(uint32_t crc, const uint8_t *at, const uint8_t *end) {
    for (; end - at >= 8; at += 8) crc = add_word(crc, word_at(at));
    for (; at < end; at++) crc = add_byte(crc, *at);
    return crc;
}

/* Copies `size` bytes to `to`, and adds them to `crc`. Overwrites them and the FAR bytes before.
 *
 * XOR is faster than the CRC instruction, so it moves all of the data into the last few kilobytes,
 * and only those go through the instruction. */
USES_CRC static uint32_t add_and_copy(uint32_t crc, uint8_t *at, size_t size, Lane *to) {
    const uint8_t *const end = at + size;
    if (size >= FAR + 2 * sizeof(Lane)) {
        /* Starting from a CRC is the same as XORing it into the first four bytes. */
        memset(at - FAR, 0, FAR);
        memcpy(at - FAR, &crc, sizeof crc);
        crc = 0;
        _Pragma("GCC unroll 4") for (; at <= end - FAR - 2 * sizeof(Lane); at += sizeof(Lane)) {
            const Lane lane = lane_at(at), sum = lane ^ carried_to(at);
            store_uncached(to++, lane);
            memcpy(at, &sum, sizeof sum);
        }
        for (; at <= end - sizeof(Lane); at += sizeof(Lane)) {
            const Lane lane = lane_at(at), sum = lane ^ carried_to(at);
            store_uncached(to++, lane);
            memset(at, 0, sizeof sum);
            crc = add_word(add_word(crc, sum[0]), sum[1]);
        }
        finish_stores();
    }
    memcpy(to, at, end - at);
    return add_bytes(crc, at, end);
}

static uint32_t masked(uint32_t crc) { return (~crc >> 15 | ~crc << 17) + 0xA282EAD8; }

USES_CRC static bool has_length(const uint8_t *header, uint64_t length) {
    return word_at(header) == length &&
           little32(header + LENGTH_BYTES) == masked(add_word(UINT32_MAX, length));
}

static bool has_checksum(const uint8_t *footer, uint32_t crc, Extent extent) {
    return little32(footer) == extent.checksum && masked(crc) == extent.checksum;
}

#ifdef __x86_64__
enum { VECTORS = 4, BLOCK_BYTES = VECTORS * sizeof(__m512i) };

/* A CRC stays the same if 16 bytes are dropped, and the carry-less products of their halves with
 * these factors are XORed into the bytes BLOCK_BYTES later. Only the last block then remains. */
static const long long LOW_FACTOR = 0xDCB17AA4, HIGH_FACTOR = 0xB9E02B86;

__attribute__((target("avx512f,vpclmulqdq"))) static uint32_t crc_by_multiplying(Bytes data) {
    const uint8_t *at = data.data, *const end = at + data.size;
    if (data.size < BLOCK_BYTES) return add_bytes(UINT32_MAX, at, end);
    const __m512i factors = _mm512_broadcast_i32x4(_mm_set_epi64x(HIGH_FACTOR, LOW_FACTOR));
    __m512i sums[VECTORS];
    for (int i = 0; i < VECTORS; i++) sums[i] = _mm512_loadu_si512(at + i * sizeof *sums);
    sums[0] ^= _mm512_maskz_set1_epi32(1, -1); /* the CRC's initial value */
    for (at += BLOCK_BYTES; end - at >= BLOCK_BYTES; at += BLOCK_BYTES)
        for (int i = 0; i < VECTORS; i++)
            sums[i] = _mm512_clmulepi64_epi128(sums[i], factors, 0x00) ^
                      _mm512_clmulepi64_epi128(sums[i], factors, 0x11) ^
                      _mm512_loadu_si512(at + i * sizeof *sums);
    uint8_t last[BLOCK_BYTES];
    memcpy(last, sums, sizeof last);
    return add_bytes(add_bytes(0, last, last + sizeof last), at, end);
}

/* For a record that fits in the core's cache. Processors with these instructions also copy without
 * fetching the target from memory, so the record is read straight to its place. */
static bool read_at_once(int fd, Extent extent, uint8_t *to, Bytes *payload) {
    to = aligned_like(to, extent.offset);
    *payload = (Bytes){to + HEADER_BYTES, (size_t)extent.length - HEADER_BYTES - FOOTER_BYTES};
    return read_exactly(fd, to, (size_t)extent.length, extent.offset) &&
           has_length(to, payload->size) &&
           has_checksum(payload->data + payload->size, crc_by_multiplying(*payload), extent);
}
#endif

bool read_record(int fd, Extent extent, uint8_t *to, Bytes *payload) {
    if (extent.length < HEADER_BYTES + FOOTER_BYTES || !HAS_CRC) return false;
#ifdef __x86_64__
    if (extent.length <= PIECE_BYTES && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("vpclmulqdq"))
        return read_at_once(fd, extent, to, payload);
#endif
    to = aligned_like(to, 0);
    *payload = (Bytes){to, (size_t)extent.length - HEADER_BYTES - FOOTER_BYTES};
    /* The kernel's copy fetches each line of its target from memory before it overwrites it. So the
     * record is read in pieces that stay in the core's cache, and is stored without that fetch. */
    uint8_t staging[FAR + CACHE_LINE + PIECE_BYTES + FOOTER_BYTES];
    uint8_t *const piece = aligned_like(staging + FAR, 0), *const first = piece - HEADER_BYTES;
    uint32_t crc = UINT32_MAX;
    for (size_t done = 0;; done += PIECE_BYTES) {
        const size_t left = payload->size - done, size = left < PIECE_BYTES ? left : PIECE_BYTES;
        /* The bytes around the pieces are the header for the first, and the footer for the last. */
        const int64_t offset = (int64_t)((uint64_t)extent.offset + done);
        if (!read_exactly(fd, first, HEADER_BYTES + size + FOOTER_BYTES, offset) ||
            (!done && !has_length(first, payload->size)))
            return false;
        crc = add_and_copy(crc, piece, size, (Lane *)(to + done));
        if (size == left) return has_checksum(piece + size, crc, extent);
    }
}
