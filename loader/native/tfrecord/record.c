/* Reading a record and verifying it while it is still in the CPU's cache. */
#include "record.h"

#if defined(__x86_64__)

#include <nmmintrin.h>
#include <string.h>
#include <unistd.h>

#define SSE42 __attribute__((target("sse4.2")))

enum { LENGTH_BYTES = 8, HEADER_BYTES = 12, FOOTER_BYTES = 4, LANE_BYTES = 1024 };

static bool supported;
/* What each byte of a CRC becomes after one lane of zeros. */
static uint32_t after_lane[4][256];

static uint64_t load(const uint8_t *at, size_t size) {
    uint64_t value = 0;
    memcpy(&value, at, size);
    return value;
}

SSE42 static void fill_tables(void) {
    for (int place = 0; place < 4; place++)
        for (uint64_t byte = 0; byte < 256; byte++) {
            uint64_t crc = byte << (8 * place);
            for (int done = 0; done < LANE_BYTES; done += 8) crc = _mm_crc32_u64(crc, 0);
            after_lane[place][byte] = crc;
        }
}

static uint32_t skip_lane(uint32_t crc) {
    return after_lane[0][crc & 255] ^ after_lane[1][crc >> 8 & 255] ^
           after_lane[2][crc >> 16 & 255] ^ after_lane[3][crc >> 24];
}

SSE42 static uint32_t masked_crc(const uint8_t *at, size_t size) {
    uint64_t crc = UINT32_MAX;
    /* The instruction takes three cycles, so three lanes run side by side. */
    for (; size >= 3 * LANE_BYTES; at += 3 * LANE_BYTES, size -= 3 * LANE_BYTES) {
        uint64_t first = 0, second = 0, third = 0;
        for (const uint8_t *word = at; word < at + LANE_BYTES; word += 8) {
            first = _mm_crc32_u64(first, load(word, 8));
            second = _mm_crc32_u64(second, load(word + LANE_BYTES, 8));
            third = _mm_crc32_u64(third, load(word + 2 * LANE_BYTES, 8));
        }
        crc = skip_lane(skip_lane(skip_lane(crc) ^ first) ^ second) ^ third;
    }
    for (; size >= 8; at += 8, size -= 8) crc = _mm_crc32_u64(crc, load(at, 8));
    for (; size; at++, size--) crc = _mm_crc32_u8(crc, *at);
    uint32_t result = ~crc;
    return (result >> 15 | result << 17) + 0xa282ead8;
}

void prepare_checksums(void) {
    supported = __builtin_cpu_supports("sse4.2");
    if (supported) fill_tables();
}

bool read_sound_record(int handle, int64_t offset, uint8_t *record, size_t size, uint32_t checksum) {
    if (!supported || size < HEADER_BYTES + FOOTER_BYTES) return false;
    size_t length = size - HEADER_BYTES - FOOTER_BYTES;
    return pread(handle, record, size, offset) == (ssize_t)size &&
           load(record, LENGTH_BYTES) == length &&
           load(record + LENGTH_BYTES, 4) == masked_crc(record, LENGTH_BYTES) &&
           load(record + HEADER_BYTES + length, FOOTER_BYTES) == checksum &&
           masked_crc(record + HEADER_BYTES, length) == checksum;
}

#else

void prepare_checksums(void) {}

bool read_sound_record(int handle, int64_t offset, uint8_t *record, size_t size, uint32_t checksum) {
    return false;
}

#endif
