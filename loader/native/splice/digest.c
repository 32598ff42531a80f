/* A keyed 128-bit hash of a file's content, which runs without the GIL at the speed of memory.
 * It is not cryptographic, so its seed must be secret from whoever supplies the files. */
#include "splice.h"

enum { LANES = 4, STRIPE_BYTES = 16 * LANES, PREFETCH_BYTES = 2048 };

static const uint64_t GOLDEN_RATIO = 0x9E3779B97F4A7C15;

/* Every bit of the result depends on every bit of both factors. */
static inline uint64_t multiply_and_fold(uint64_t a, uint64_t b) {
    unsigned __int128 product = (unsigned __int128)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static uint64_t next_key(uint64_t *state) {
    *state += GOLDEN_RATIO;
    return multiply_and_fold(multiply_and_fold(*state, GOLDEN_RATIO), *state | 1);
}

static inline void absorb(uint64_t lanes[LANES], uint64_t key, const uint8_t *stripe) {
    for (int lane = 0; lane < LANES; lane++) {
        uint64_t words[2];
        memcpy(words, stripe + sizeof words * lane, sizeof words);
        lanes[lane] = multiply_and_fold(words[0] ^ key, words[1] ^ lanes[lane]);
    }
}

Digest digest_of(Bytes data, uint64_t seed) {
    const uint64_t key = next_key(&seed);
    Digest digest = {next_key(&seed) ^ data.size, next_key(&seed)};
    uint64_t lanes[LANES];
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = next_key(&seed);
    for (; data.size >= STRIPE_BYTES; data = skip(data, STRIPE_BYTES)) {
        /* The hardware prefetcher stops at the end of each page. */
        __builtin_prefetch((const void *)((uintptr_t)data.data + PREFETCH_BYTES));
        absorb(lanes, key, data.data);
    }
    uint8_t last[STRIPE_BYTES] = {0};
    if (data.size) memcpy(last, data.data, data.size);
    absorb(lanes, key, last);
    for (int lane = 0; lane < LANES; lane++) {
        digest.low = multiply_and_fold(lanes[lane] ^ key, digest.low);
        digest.high = multiply_and_fold(lanes[lane] ^ digest.high, digest.low ^ key);
    }
    return digest;
}
