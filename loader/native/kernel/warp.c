/* Affine warps with Pillow's filters and edges. Each output pixel is a weighted sum of 4 x 4 taps.
 * The taps are found for a block of pixels at a time, so that this is vectorized too. */
#include <string.h>

#include "kernel.h"

#define INLINED static inline __attribute__((always_inline))

/* A line holds the TAPS neighbouring pixels of one source row. */
enum { TAPS = 4, LINE_BYTES = 16, LANES = 8, BLOCK = 64 };

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

/* Added before rounding down, so that a flat area keeps its level. */
static const float FLOAT_ERROR = 0.001f;

/* Where the pixels of a block lie along one axis of the source. */
typedef struct {
    int32_t first[BLOCK]; /* the position of the first tap */
    int32_t is_inside[BLOCK];
    float weights[TAPS][BLOCK];
} BlockTaps;

VECTORIZED static void find_taps(double start, double step, double size, bool is_bicubic,
                                 BlockTaps *restrict taps) {
    float fractions[BLOCK];
    for (int i = 0; i < BLOCK; i++) {
        double position = start + step * i;
        taps->is_inside[i] = (position >= 0) & (position < size); /* false for NaN */
        /* The bits of a position outside are cleared, so that it converts to an integer. */
        int64_t bits;
        memcpy(&bits, &position, sizeof bits);
        bits &= -(int64_t)taps->is_inside[i];
        memcpy(&position, &bits, sizeof bits);
        int32_t next_centre = (int32_t)(position + 0.5);
        taps->first[i] = next_centre - 2;
        fractions[i] = (float)(position + 0.5 - next_centre);
    }
    /* Pillow's warps use the cubic with a = -1, which is the bilinear filter plus a correction. */
    float cubic = is_bicubic;
    for (int i = 0; i < BLOCK; i++) {
        float t = fractions[i], bend = cubic * t * (1 - t);
        taps->weights[0][i] = -bend * (1 - t);
        taps->weights[1][i] = (1 - t) + bend * (1 - t);
        taps->weights[2][i] = t + bend * t;
        taps->weights[3][i] = -bend * t;
    }
}

/* Copies the taps of a pixel near the source's edge, beyond which the edge pixels repeat. */
static void gather_taps(ImagePair pair, ptrdiff_t top, ptrdiff_t left, uint8_t *lines) {
    for (int row = 0; row < TAPS; row++) {
        ptrdiff_t y = smaller(larger(top + row, 0), pair.height - 1);
        for (int column = 0; column < TAPS; column++) {
            ptrdiff_t x = smaller(larger(left + column, 0), pair.width - 1);
            const uint8_t *pixel = pair.source + (y * pair.width + x) * pair.channels;
            for (int c = 0; c < pair.channels; c++)
                lines[row * LINE_BYTES + column * pair.channels + c] = pixel[c];
        }
    }
}

/* Adds the weighted first LANES bytes of a line to `sum`. */
INLINED void add_line(const uint8_t *p, float weight, Floats *sum) {
    Ints levels = {p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7]};
    *sum += weight * __builtin_convertvector(levels, Floats);
}

/* `channels` is a constant in each copy of this function, and so are the lanes that it picks. */
INLINED void warp_pixels(ImagePair pair, int channels, const BlockTaps *x, const BlockTaps *y,
                         int count, const uint8_t *fill, uint8_t *restrict output) {
    uint8_t gathered[TAPS * LINE_BYTES] = {0};
    float sums[BLOCK * MAX_CHANNELS + LANES];
    Ints is_left_tap = (Ints){0, 1, 2, 3, 4, 5, 6, 7} < channels;
    for (int i = 0; i < count; i++) {
        if (!(x->is_inside[i] & y->is_inside[i])) {
            for (int c = 0; c < channels; c++) sums[i * channels + c] = fill[c];
            continue;
        }
        ptrdiff_t top = y->first[i], left = x->first[i], stride = pair.width * channels;
        const uint8_t *lines = gathered;
        if (top >= 0 && top + TAPS <= pair.height && left >= 0 &&
            (left + 2) * channels + LANES <= stride) {
            lines = pair.source + top * stride + left * channels;
        } else {
            gather_taps(pair, top, left, gathered);
            stride = LINE_BYTES;
        }
        /* A vector holds two neighbouring taps, with all their channels. */
        Floats pairs = {0};
        for (int tap = 0; tap < TAPS; tap += 2) {
            Floats sum = {0};
            for (int row = 0; row < TAPS; row++)
                add_line(lines + row * stride + tap * channels, y->weights[row][i], &sum);
            Ints if_left = (Ints)(sum * x->weights[tap][i]) & is_left_tap;
            pairs += (Floats)(if_left | ((Ints)(sum * x->weights[tap + 1][i]) & ~is_left_tap));
        }
        pairs += (Floats){pairs[channels], pairs[channels + 1], pairs[channels + 2]};
        memcpy(sums + i * channels, &pairs, sizeof pairs);
    }
    for (int i = 0; i < count * channels; i++) output[i] = to_byte(sums[i] + FLOAT_ERROR);
}

VECTORIZED static void warp_block(ImagePair pair, const BlockTaps *x, const BlockTaps *y, int count,
                                  const uint8_t *fill, uint8_t *restrict output) {
    if (pair.channels == 3)
        warp_pixels(pair, 3, x, y, count, fill, output);
    else
        warp_pixels(pair, 1, x, y, count, fill, output);
}

void warp_image(ImagePair pair, const double matrix[6], bool is_bicubic, const uint8_t *fill) {
    BlockTaps x, y;
    for (ptrdiff_t row = 0; row < pair.height; row++) {
        for (ptrdiff_t left = 0; left < pair.width; left += BLOCK) {
            double centre_x = left + 0.5, centre_y = row + 0.5;
            find_taps(matrix[0] * centre_x + matrix[1] * centre_y + matrix[2], matrix[0],
                      pair.width, is_bicubic, &x);
            find_taps(matrix[3] * centre_x + matrix[4] * centre_y + matrix[5], matrix[3],
                      pair.height, is_bicubic, &y);
            warp_block(pair, &x, &y, (int)smaller(BLOCK, pair.width - left), fill,
                       pair.output + (row * pair.width + left) * pair.channels);
        }
    }
}
