/* The backend for x86-64 with AVX2 and F16C. Inputs too short for a vector go to portable.c. */
#include "kernel.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2,f16c")))
#define AVX2_INLINE static inline AVX2 __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

enum { LANE = 16 };

AVX2_INLINE __m128i load16(const void *from) { return _mm_loadu_si128(from); }
AVX2_INLINE __m256i load32(const void *from) { return _mm256_loadu_si256(from); }
AVX2_INLINE void store16(void *to, __m128i value) { _mm_storeu_si128(to, value); }
AVX2_INLINE void store32(void *to, __m256i value) { _mm256_storeu_si256(to, value); }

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

static AVX2 void to_columns(const uint8_t *const *rows, ptrdiff_t length, uint8_t *columns) {
    if (length < LANE) {
        portable_backend.to_columns(rows, length, columns);
        return;
    }
    for (ptrdiff_t next = 0; next < length; next += LANE) {
        ptrdiff_t at = smaller(next, length - LANE); /* Move the last block back into bounds. */
        __m256i block[LANE];
        UNROLLED for (int i = 0; i < LANE; i++)
            block[i] = _mm256_set_m128i(load16(rows[i + LANE] + at), load16(rows[i] + at));
        transpose(block);
        UNROLLED for (int i = 0; i < LANE; i++) store32(columns + (at + i) * CHUNK, block[i]);
    }
}

static AVX2 void to_rows(const uint8_t *columns, ptrdiff_t length, uint8_t *rows,
                         ptrdiff_t stride) {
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

/* The bytes of two chunks in alternation, which takes two vectors. */
AVX2_INLINE void interleave(__m256i first, __m256i second, __m256i halves[2]) {
    halves[0] = _mm256_unpacklo_epi8(first, second);
    halves[1] = _mm256_unpackhi_epi8(first, second);
}

/* From interleaved bytes, the even or the odd pairs as 16-bit numbers. With `repeats_first`, each
 * pair's first byte also takes the place of its second. */
AVX2_INLINE __m256i widen_pairs(__m256i pairs, bool odd, bool repeats_first) {
    const __m256i even = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, -1, 1, -1, 4, -1, 5, -1, 8, -1, 9, -1, 12, -1, 13, -1));
    return _mm256_shuffle_epi8(
        pairs, (even | _mm256_set1_epi8(2 * odd)) & ~_mm256_set1_epi8(repeats_first));
}

/* Products with the weights' high parts are summed in 16 bits. The low parts need 32-bit sums, kept
 * separately for even and odd pixels. This adds the top halves of those, and drops the fraction. */
AVX2_INLINE __m256i levels_of(__m256i high, const __m256i low[2]) {
    __m256i carry = _mm256_blend_epi16(_mm256_srli_epi32(low[0], LOW_BITS), low[1], 0xaa);
    return _mm256_srai_epi16(_mm256_add_epi16(high, carry), HIGH_BITS);
}

AVX2_INLINE __m256i blend_pairs(const WeightPair *weights, int32_t pairs, int16_t rounding,
                                const uint8_t *line, ptrdiff_t stride) {
    __m256i high[2] = {_mm256_set1_epi16(rounding), _mm256_set1_epi16(rounding)}, low[2][2] = {0};
    for (int32_t pair = 0; pair < pairs; pair++, line += 2 * stride) {
        __m256i both[2];
        interleave(load32(line), load32(line + stride), both);
        __m256i high_weights = broadcast32(weights[pair].high);
        __m256i low_weights = broadcast32(weights[pair].low);
        UNROLLED for (int i = 0; i < 2; i++) {
            high[i] = _mm256_add_epi16(high[i], _mm256_maddubs_epi16(both[i], high_weights));
            UNROLLED for (int odd = 0; odd < 2; odd++)
                low[i][odd] = _mm256_add_epi32(
                    low[i][odd], _mm256_madd_epi16(widen_pairs(both[i], odd, false), low_weights));
        }
    }
    return _mm256_packus_epi16(levels_of(high[0], low[0]), levels_of(high[1], low[1]));
}

/* If the weights add up to exactly 1, a sum is one tap plus the others' weighted differences from
 * it. For two or three taps, which most resizes have, that saves a third of the multiplications. */
AVX2_INLINE __m256i blend_two(WeightPair weights, int16_t rounding, const uint8_t *line,
                              ptrdiff_t stride) {
    __m256i zero = {0}, first[2], second[2], levels[2];
    interleave(load32(line), zero, first);
    interleave(load32(line + stride), zero, second);
    UNROLLED for (int i = 0; i < 2; i++) {
        __m256i step = _mm256_sub_epi16(second[i], first[i]);
        __m256i sum = _mm256_add_epi16(_mm256_mullo_epi16(step, _mm256_set1_epi16(weights.high[1])),
                                       _mm256_set1_epi16(rounding));
        sum = _mm256_add_epi16(sum, _mm256_mulhi_epi16(step, _mm256_set1_epi16(weights.low[1])));
        levels[i] = _mm256_add_epi16(first[i], _mm256_srai_epi16(sum, HIGH_BITS));
    }
    return _mm256_packus_epi16(levels[0], levels[1]);
}

/* Only the low parts use differences, from the third tap. `weights` are those of the other two. */
AVX2_INLINE __m256i blend_three(WeightPair weights, int16_t rounding, const uint8_t *line,
                                ptrdiff_t stride) {
    /* The third tap is paired with a constant 1, whose weight is the rounding. */
    const uint8_t third_high = (1 << HIGH_BITS) - weights.high[0] - weights.high[1];
    __m256i third_weights = _mm256_set1_epi16(third_high | rounding << 8);
    __m256i both[2], third[2], low[2], levels[2];
    interleave(load32(line), load32(line + stride), both);
    interleave(load32(line + 2 * stride), _mm256_set1_epi8(1), third);
    UNROLLED for (int i = 0; i < 2; i++) {
        UNROLLED for (int odd = 0; odd < 2; odd++)
            low[odd] = _mm256_madd_epi16(_mm256_sub_epi16(widen_pairs(both[i], odd, false),
                                                          widen_pairs(third[i], odd, true)),
                                         broadcast32(weights.low));
        __m256i high = _mm256_add_epi16(_mm256_maddubs_epi16(both[i], broadcast32(weights.high)),
                                        _mm256_maddubs_epi16(third[i], third_weights));
        levels[i] = levels_of(high, low);
    }
    return _mm256_packus_epi16(levels[0], levels[1]);
}

/* Rounding moves the weights' sum by only a few units, so their low parts tell. */
static inline bool adds_up_to_one(const WeightPair *weights, int count) {
    uint16_t sum = 0;
    for (int tap = 0; tap < count; tap++) sum += weights[tap / 2].low[tap % 2];
    return sum == 0;
}

/* `exact_taps` is 2 or 3 if there are that many weights and they add up to 1, and otherwise 0. */
AVX2_INLINE void blend_line(const Blend *b, ptrdiff_t i, int32_t pairs, int exact_taps) {
    const WeightPair *weights = b->taps[i].weights, first = weights[0];
    const ptrdiff_t stride = b->line_stride;
    const uint8_t *line = b->lines + b->taps[i].start * stride;
    uint8_t *output = b->output + i * b->output_stride;
    for (ptrdiff_t chunk = 0; chunk < b->chunks; chunk++, line += CHUNK)
        store32(output + chunk * b->output_chunk_stride,
                exact_taps == 2   ? blend_two(first, b->rounding, line, stride)
                : exact_taps == 3 ? blend_three(first, b->rounding, line, stride)
                                  : blend_pairs(weights, pairs, b->rounding, line, stride));
}

static AVX2 void blend(const Blend *given) {
    Blend b = *given; /* a copy, which the stores cannot alias */
    for (ptrdiff_t i = 0; i < b.count; i++) {
        const int32_t count = b.taps[i].count, pairs = (count + 1) / 2;
        /* Constant counts let the compiler unroll the common cases. */
        if (count == 2 && adds_up_to_one(b.taps[i].weights, 2))
            blend_line(&b, i, 1, 2);
        else if (count == 3 && adds_up_to_one(b.taps[i].weights, 3))
            blend_line(&b, i, 2, 3);
        else if (pairs == 1)
            blend_line(&b, i, 1, 0);
        else if (pairs == 2)
            blend_line(&b, i, 2, 0);
        else
            blend_line(&b, i, pairs, 0);
    }
}

/* Shuffle masks that rearrange 16 RGB pixels, held in three input vectors, into three output
 * vectors. The mask at [planar][flip][to][from] picks the bytes that output vector `to` takes from
 * input vector `from`. */
static int8_t rgb_shuffles[2][2][3][3][LANE];

static void plan_rgb_shuffles(bool planar, bool flip) {
    memset(rgb_shuffles[planar][flip], -1, sizeof rgb_shuffles[0][0]);
    for (int from = 0; from < 3 * LANE; from++) {
        int pixel = flip ? LANE - 1 - from / 3 : from / 3, channel = from % 3;
        int to = planar ? channel * LANE + pixel : pixel * 3 + channel;
        rgb_shuffles[planar][flip][to / LANE][from / LANE][to % LANE] = from % LANE;
    }
}

static AVX2 void arrange(const Job *job, const uint8_t *rows, ptrdiff_t stride, ptrdiff_t count,
                         uint8_t *output, ptrdiff_t plane_stride) {
    ptrdiff_t width = job->x.output_size;
    bool flip = job->x.flip, planar = job->planar;
    if (width < 2 * LANE || job->channels != 3 || !(flip || planar)) {
        portable_backend.arrange(job, rows, stride, count, output, plane_stride);
        return;
    }
    __m256i shuffles[3][3];
    UNROLLED for (int i = 0; i < 9; i++)
        shuffles[i / 3][i % 3] =
            _mm256_broadcastsi128_si256(load16(rgb_shuffles[planar][flip][i / 3][i % 3]));
    /* Each of the two lanes takes 16 pixels. */
    ptrdiff_t pixel_step = planar ? 1 : 3, second = flip ? -3 * LANE : 3 * LANE;
    for (ptrdiff_t row = 0; row < count; row++, output += width * pixel_step) {
        for (ptrdiff_t next = 0; next < width; next += 2 * LANE) {
            ptrdiff_t x = smaller(next, width - 2 * LANE);
            const uint8_t *from = rows + row * stride + 3 * (flip ? width - LANE - x : x);
            __m256i in[3];
            UNROLLED for (int i = 0; i < 3; i++)
                in[i] = _mm256_set_m128i(load16(from + second + i * LANE), load16(from + i * LANE));
            UNROLLED for (int to = 0; to < 3; to++) {
                __m256i bytes = _mm256_shuffle_epi8(in[0], shuffles[to][0]) |
                                _mm256_shuffle_epi8(in[1], shuffles[to][1]) |
                                _mm256_shuffle_epi8(in[2], shuffles[to][2]);
                if (planar) {
                    store32(output + x + to * plane_stride, bytes);
                } else {
                    store16(output + 3 * x + to * LANE, _mm256_castsi256_si128(bytes));
                    store16(output + 3 * x + (3 + to) * LANE, _mm256_extracti128_si256(bytes, 1));
                }
            }
        }
    }
}

/* Converts eight elements at a time. If fewer than eight remain, the last vector is moved back to
 * finish at `end`, so some elements are written twice. */
AVX2_INLINE void convert_range(ElementType type, bool stream, int period, const float *scales,
                               const float *shifts, const uint8_t *bytes, ptrdiff_t begin,
                               ptrdiff_t end, uint8_t *output) {
    for (ptrdiff_t next = begin; next < end; next += 8) {
        size_t at = stream ? next : smaller(next, end - 8), phase = at % period;
        __m256i levels = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)(bytes + at)));
        __m256 values = _mm256_cvtepi32_ps(levels) * _mm256_loadu_ps(scales + phase) +
                        _mm256_loadu_ps(shifts + phase);
        void *to = output + at * type;
        if (type == FLOAT32 && stream)
            _mm256_stream_ps(to, values);
        else if (type == FLOAT32)
            store32(to, _mm256_castps_si256(values));
        else if (stream)
            _mm_stream_si128(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
        else
            store16(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    }
}

/* A batch is larger than the CPU cache, so whole cache lines use streaming stores to bypass it. */
AVX2_INLINE void convert_as(ElementType type, int period, Conversion c, const uint8_t *bytes,
                            ptrdiff_t count, uint8_t *output) {
    float scales[8 + MAX_CHANNELS], shifts[8 + MAX_CHANNELS];
    UNROLLED for (int i = 0; i < 8 + MAX_CHANNELS; i++) {
        scales[i] = c.scale[i % period];
        shifts[i] = c.shift[i % period];
    }
    ptrdiff_t line = CACHE_LINE / type, head = 0, tail = 0;
    if ((uintptr_t)output % type == 0 && count >= 4 * line) {
        head = -(uintptr_t)output % CACHE_LINE / type;
        tail = count - (count - head) % line;
        /* The elements before `head` and from `tail` on get ordinary stores of 8 elements. Extend
         * either part if it is shorter than 8, so those stores do not touch a streamed line. */
        if (head > 0 && head < 8) head += line;
        if (tail < count && count - tail < 8) tail -= line;
        /* The next call usually writes the `count` elements after these. Their last cache line gets
         * ordinary stores, so prefetch that line to avoid a stall. */
        __builtin_prefetch((void *)((uintptr_t)output + 2 * count * type), 1);
    }
    convert_range(type, false, period, scales, shifts, bytes, 0, head, output);
    convert_range(type, true, period, scales, shifts, bytes, head, tail, output);
    convert_range(type, false, period, scales, shifts, bytes, tail, count, output);
}

static AVX2 void stream_bytes(const uint8_t *bytes, ptrdiff_t count, uint8_t *output) {
    for (ptrdiff_t at = 0; at < count; at += sizeof(__m256i))
        _mm256_stream_si256((void *)(output + at), _mm256_loadu_si256((const void *)(bytes + at)));
}

static AVX2 void convert(Conversion c, const uint8_t *bytes, ptrdiff_t count, uint8_t *output) {
    if (c.type == UINT8 && c.is_batch && ((uintptr_t)output | count) % CACHE_LINE == 0)
        stream_bytes(bytes, count, output);
    else if (c.type == UINT8 || count < 8)
        portable_backend.convert(c, bytes, count, output);
    else if (c.type == FLOAT32 && c.period == 1)
        convert_as(FLOAT32, 1, c, bytes, count, output);
    else if (c.type == FLOAT32)
        convert_as(FLOAT32, 3, c, bytes, count, output);
    else if (c.period == 1)
        convert_as(FLOAT16, 1, c, bytes, count, output);
    else
        convert_as(FLOAT16, 3, c, bytes, count, output);
}

static void flush(void) { _mm_sfence(); }

const Backend *avx2_backend(void) {
    static const Backend backend = {"avx2", to_columns, to_rows, blend, arrange, convert, flush};
    unsigned eax, ebx, ecx, edx;
    if (!__builtin_cpu_supports("avx2") || !__get_cpuid(1, &eax, &ebx, &ecx, &edx) ||
        !(ecx & bit_F16C))
        return NULL;
    for (int variant = 0; variant < 4; variant++) plan_rgb_shuffles(variant & 1, variant & 2);
    return &backend;
}

#else

const Backend *avx2_backend(void) { return NULL; }

#endif
