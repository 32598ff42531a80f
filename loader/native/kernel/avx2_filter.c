/* The AVX2 loops that resize: transposing bands and summing lines. */
#include "kernel.h"

#ifdef __x86_64__
#include "avx2.h"

/* Transposes 16 x 16 bytes in each lane: four perfect shuffles swap a byte's row and column. */
AVX2_INLINE void transpose(__m256i block[LANE]) {
    UNROLLED for (int round = 0; round < 4; round++) {
        __m256i next[LANE];
        UNROLLED for (int i = 0; i < LANE / 2; i++) {
            next[2 * i] = _mm256_unpacklo_epi8(block[i], block[i + LANE / 2]);
            next[2 * i + 1] = _mm256_unpackhi_epi8(block[i], block[i + LANE / 2]);
        }
        UNROLLED for (int i = 0; i < LANE; i++) block[i] = next[i];
    }
}

AVX2 void avx2_to_columns(const uint8_t *const *rows, ptrdiff_t length, uint8_t *columns) {
    if (length < LANE) {
        portable_backend.to_columns(rows, length, columns);
        return;
    }
    for (ptrdiff_t next = 0; next < length; next += LANE) {
        ptrdiff_t at = smaller(next, length - LANE); /* The last block overlaps, not overruns. */
        __m256i block[LANE];
        UNROLLED for (int i = 0; i < LANE; i++)
            block[i] = _mm256_set_m128i(load16(rows[i + LANE] + at), load16(rows[i] + at));
        transpose(block);
        UNROLLED for (int i = 0; i < LANE; i++) store32(columns + (at + i) * CHUNK, block[i]);
    }
}

AVX2 void avx2_to_rows(const uint8_t *columns, ptrdiff_t length, uint8_t *rows, ptrdiff_t stride) {
    for (int half = 0; half < CHUNK; half += LANE) {
        for (ptrdiff_t at = 0; at < length; at += CHUNK) {
            const uint8_t *from = columns + at * CHUNK + half;
            __m256i block[LANE];
            UNROLLED for (int i = 0; i < LANE; i++)
                block[i] =
                    _mm256_set_m128i(load16(from + (i + LANE) * CHUNK), load16(from + i * CHUNK));
            transpose(block);
            UNROLLED for (int i = 0; i < LANE; i++)
                store32(rows + (half + i) * stride + at, block[i]);
        }
    }
}

AVX2_INLINE __m256i broadcast32(const void *from) {
    int32_t value;
    memcpy(&value, from, sizeof value);
    return _mm256_set1_epi32(value);
}

/* The weights' high parts are summed in 16 bits. Their low parts need 32, so the even and the odd
 * pixels are summed apart, and the top halves of those sums are added at the end. */
AVX2_INLINE __m256i blend_chunk(const WeightPair *weights, int32_t pairs, __m256i rounding,
                                const uint8_t *line, ptrdiff_t stride) {
    const __m256i widen_even = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13, -1));
    const __m256i widen_odd = widen_even | _mm256_set1_epi8(2);
    __m256i high[2] = {rounding, rounding}, even[2] = {0}, odd[2] = {0};
    for (int32_t pair = 0; pair < pairs; pair++, line += 2 * stride) {
        __m256i first = load32(line), second = load32(line + stride);
        __m256i both[2] = {_mm256_unpacklo_epi8(first, second),
                           _mm256_unpackhi_epi8(first, second)};
        __m256i high_weights = broadcast32(weights[pair].high);
        __m256i low_weights = broadcast32(weights[pair].low);
        UNROLLED for (int i = 0; i < 2; i++) {
            high[i] = _mm256_add_epi16(high[i], _mm256_maddubs_epi16(both[i], high_weights));
            even[i] = _mm256_add_epi32(
                even[i], _mm256_madd_epi16(_mm256_shuffle_epi8(both[i], widen_even), low_weights));
            odd[i] = _mm256_add_epi32(
                odd[i], _mm256_madd_epi16(_mm256_shuffle_epi8(both[i], widen_odd), low_weights));
        }
    }
    UNROLLED for (int i = 0; i < 2; i++) {
        __m256i carry = _mm256_blend_epi16(_mm256_srli_epi32(even[i], LOW_BITS), odd[i], 0xaa);
        high[i] = _mm256_srai_epi16(_mm256_add_epi16(high[i], carry), WEIGHT_BITS - LOW_BITS);
    }
    return _mm256_packus_epi16(high[0], high[1]);
}

AVX2_INLINE void blend_line(const Blend *b, ptrdiff_t i, int32_t pairs) {
    const WeightPair *restrict weights = b->taps[i].weights;
    const uint8_t *line = b->lines + b->taps[i].start * b->line_stride;
    uint8_t *output = b->output + i * b->output_stride;
    __m256i rounding = _mm256_set1_epi16(b->rounding);
    for (ptrdiff_t chunk = 0; chunk < b->chunks; chunk++)
        store32(output + chunk * b->output_chunk_stride,
                blend_chunk(weights, pairs, rounding, line + chunk * CHUNK, b->line_stride));
}

AVX2 void avx2_blend(const Blend *given) {
    Blend b = *given; /* a copy, which the stores cannot alias */
    for (ptrdiff_t i = 0; i < b.count; i++) {
        int32_t pairs = (b.taps[i].count + 1) / 2;
        /* The common counts get loops of their own, unrolled. */
        if (pairs == 1)
            blend_line(&b, i, 1);
        else if (pairs == 2)
            blend_line(&b, i, 2);
        else
            blend_line(&b, i, pairs);
    }
}

#endif
