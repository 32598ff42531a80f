/* The AVX2 backend, and its loops that lay out and convert the output. */
#include "kernel.h"

#ifdef __x86_64__
#include <cpuid.h>

#include "avx2.h"

/* [planar][flip][to][from]: which bytes of each vector of 16 RGB pixels go to each result. */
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
    if (width < LANE || job->channels != 3 || !(flip || planar)) {
        portable_backend.arrange(job, rows, stride, count, output, plane_stride);
        return;
    }
    __m128i shuffles[3][3];
    memcpy(shuffles, rgb_shuffles[planar][flip], sizeof shuffles);
    ptrdiff_t pixel_step = planar ? 1 : 3, vector_step = planar ? plane_stride : LANE;
    for (ptrdiff_t row = 0; row < count; row++, output += width * pixel_step) {
        for (ptrdiff_t next = 0; next < width; next += LANE) {
            ptrdiff_t x = smaller(next, width - LANE);
            const uint8_t *from = rows + row * stride + 3 * (flip ? width - LANE - x : x);
            __m128i a = load16(from), b = load16(from + LANE), c = load16(from + 2 * LANE);
            UNROLLED for (int to = 0; to < 3; to++)
                store16(output + x * pixel_step + to * vector_step,
                        _mm_shuffle_epi8(a, shuffles[to][0]) |
                            _mm_shuffle_epi8(b, shuffles[to][1]) |
                            _mm_shuffle_epi8(c, shuffles[to][2]));
        }
    }
}

/* Converts eight elements at a time from `begin`; the last eight end at `end`. */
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

/* A batch is larger than the cache, so whole cache lines are streamed past it. */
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
        /* The edges are written as whole vectors, which must stay off the streamed lines. */
        if (head > 0 && head < 8) head += line;
        if (tail < count && count - tail < 8) tail -= line;
        /* The next strip's last line is not streamed either, and would stall on a miss. */
        __builtin_prefetch((void *)((uintptr_t)output + 2 * count * type), 1);
    }
    convert_range(type, false, period, scales, shifts, bytes, 0, head, output);
    convert_range(type, true, period, scales, shifts, bytes, head, tail, output);
    convert_range(type, false, period, scales, shifts, bytes, tail, count, output);
}

static AVX2 void convert(Conversion c, const uint8_t *bytes, ptrdiff_t count, uint8_t *output) {
    if (c.type == UINT8 || count < 8)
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

static void finish(void) { _mm_sfence(); }

const Backend *avx2_backend(void) {
    static const Backend backend = {
        "avx2", avx2_to_columns, avx2_to_rows, avx2_blend, arrange, convert, finish,
    };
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
