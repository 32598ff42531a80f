/* Shared by the inner loops for x86-64 with AVX2 and F16C.
 * They leave runs that are too short for a vector to portable.c. */
#ifndef FEEDLINE_AVX2_H
#define FEEDLINE_AVX2_H

#include <immintrin.h>
#include <string.h>

#include "kernel.h"

#define AVX2 __attribute__((target("avx2,f16c")))
#define AVX2_INLINE static inline AVX2 __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

enum { LANE = 16 };

AVX2_INLINE __m128i load16(const void *from) { return _mm_loadu_si128(from); }
AVX2_INLINE __m256i load32(const void *from) { return _mm256_loadu_si256(from); }
AVX2_INLINE void store16(void *to, __m128i value) { _mm_storeu_si128(to, value); }
AVX2_INLINE void store32(void *to, __m256i value) { _mm256_storeu_si256(to, value); }

AVX2 void avx2_to_columns(const uint8_t *const *rows, ptrdiff_t length, uint8_t *columns);
AVX2 void avx2_to_rows(const uint8_t *columns, ptrdiff_t length, uint8_t *rows, ptrdiff_t stride);
AVX2 void avx2_blend(const Blend *blend);

#endif
