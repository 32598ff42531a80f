/* Colour changes and filters, as plain loops that the compiler vectorizes. */
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

static inline int grey_of(const uint8_t *rgb) {
    return (rgb[0] * 19595 + rgb[1] * 38470 + rgb[2] * 7471 + 0x8000) >> 16;
}

static inline uint8_t mix(int base, int value, float factor) {
    return to_byte((float)base + factor * (float)(value - base));
}

VECTORIZED static int mean_grey(const uint8_t *source, ptrdiff_t pixels, int channels) {
    int64_t sum = 0;
    if (channels == 1)
        for (ptrdiff_t i = 0; i < pixels; i++) sum += source[i];
    else
        for (ptrdiff_t i = 0; i < pixels; i++) sum += grey_of(source + 3 * i);
    return (int)((sum + pixels / 2) / pixels);
}

VECTORIZED static void mix_with_level(const uint8_t *restrict source, uint8_t *restrict output,
                                      ptrdiff_t count, int base, float factor) {
    for (ptrdiff_t i = 0; i < count; i++) output[i] = mix(base, source[i], factor);
}

VECTORIZED static void mix_with_grey(const uint8_t *restrict source, uint8_t *restrict output,
                                     ptrdiff_t pixels, float factor) {
    for (ptrdiff_t i = 0; i < pixels; i++) {
        int grey = grey_of(source + 3 * i);
        for (int c = 0; c < 3; c++) output[3 * i + c] = mix(grey, source[3 * i + c], factor);
    }
}

void blend_image(ImagePair pair, BlendBase base, float factor) {
    ptrdiff_t pixels = pair.height * pair.width;
    if (base != GREY) {
        int flat = base == BLACK ? 0 : mean_grey(pair.source, pixels, pair.channels);
        mix_with_level(pair.source, pair.output, pixels * pair.channels, flat, factor);
    } else if (pair.channels == 3) {
        mix_with_grey(pair.source, pair.output, pixels, factor);
    } else {
        memcpy(pair.output, pair.source, pixels);
    }
}

/* Stretches the levels that occur to the whole range. */
static void autocontrast_table(const int64_t *counts, uint8_t *table) {
    int low = 0, high = 255;
    while (!counts[low]) low++;
    while (!counts[high]) high--;
    double scale = high > low ? 255.0 / (high - low) : 1, offset = high > low ? -low * scale : 0;
    for (int level = low; level <= high; level++)
        table[level] = (uint8_t)imin((int)(level * scale + offset), 255);
}

/* Gives each level an equal share of the pixels, not counting those of the highest level. */
static void equalize_table(const int64_t *counts, int64_t pixels, uint8_t *table) {
    int high = 255;
    while (!counts[high]) high--;
    int64_t share = (pixels - counts[high]) / 255, below = share / 2;
    for (int level = 0; level <= high; below += counts[level++])
        table[level] = (uint8_t)(share ? smaller(below / share, 255) : level);
}

void spread_levels(ImagePair pair, bool equalizes) {
    ptrdiff_t pixels = pair.height * pair.width, length = pixels * pair.channels;
    for (int c = 0; c < pair.channels; c++) {
        int64_t counts[256] = {0};
        uint8_t table[256] = {0};
        for (ptrdiff_t i = c; i < length; i += pair.channels) counts[pair.source[i]]++;
        if (equalizes)
            equalize_table(counts, pixels, table);
        else
            autocontrast_table(counts, table);
        for (ptrdiff_t i = c; i < length; i += pair.channels)
            pair.output[i] = table[pair.source[i]];
    }
}

VECTORIZED static void sharpen_row(const uint8_t *restrict row, uint8_t *restrict output,
                                   ptrdiff_t length, int channels, float factor) {
    const uint8_t *above = row - length, *below = row + length;
    for (ptrdiff_t i = channels; i < length - channels; i++) {
        /* The mean of 3 x 3 pixels, rounded, in which the centre counts five times. */
        uint16_t sum = 6 + 4 * row[i];
        for (int x = -1; x <= 1; x++)
            sum += above[i + x * channels] + row[i + x * channels] + below[i + x * channels];
        output[i] = mix(sum / 13, row[i], factor);
    }
}

void sharpen_image(ImagePair pair, float factor) {
    ptrdiff_t length = pair.width * pair.channels;
    memcpy(pair.output, pair.source, pair.height * length);
    for (ptrdiff_t y = 1; y < pair.height - 1; y++)
        sharpen_row(pair.source + y * length, pair.output + y * length, length, pair.channels,
                    factor);
}

/* A pixel's chroma is its largest channel value minus its smallest, and its hue is a position on a
 * circle of 6 * chroma steps. Rotating the hue changes neither the largest value nor the chroma. */
VECTORIZED static void rotate_pixels(const uint8_t *restrict source, uint8_t *restrict output,
                                     ptrdiff_t pixels, float sixths) {
    for (ptrdiff_t i = 0; i < pixels; i++) {
        int r = source[3 * i], g = source[3 * i + 1], b = source[3 * i + 2];
        int max = imax(r, imax(g, b)), chroma = max - imin(r, imin(g, b)), ring = 6 * chroma;
        int hue = max == r ? g - b : max == g ? 2 * chroma + b - r : 4 * chroma + r - g;
        hue += (int)(sixths * (float)chroma + 0.5f);
        for (int c = 0; c < 3; c++) {
            int distance = abs(hue - 2 * c * chroma); /* from this channel's pure hue */
            distance = imin(distance, abs(distance - ring));
            distance = imin(distance, ring - distance);
            output[3 * i + c] = (uint8_t)(max - imin(imax(distance - chroma, 0), chroma));
        }
    }
}

void rotate_hue(ImagePair pair, float turn) {
    float sixths = 6 * (turn < 0 ? turn + 1 : turn);
    rotate_pixels(pair.source, pair.output, pair.height * pair.width, sixths);
}

/* Reflects an index at the borders, without repeating the edge pixel. */
static ptrdiff_t reflect(ptrdiff_t index, ptrdiff_t size) {
    if (size == 1) return 0;
    index = (index < 0 ? -index : index) % (2 * size - 2);
    return index < size ? index : 2 * size - 2 - index;
}

VECTORIZED static void blur_vertical(ImagePair pair, ptrdiff_t y, const float *weights,
                                     ptrdiff_t radius, float *restrict line) {
    ptrdiff_t length = pair.width * pair.channels;
    const uint8_t *centre = pair.source + y * length;
    for (ptrdiff_t i = 0; i < length; i++) line[i] = weights[0] * centre[i];
    for (ptrdiff_t tap = 1; tap <= radius; tap++) {
        const uint8_t *above = pair.source + reflect(y - tap, pair.height) * length;
        const uint8_t *below = pair.source + reflect(y + tap, pair.height) * length;
        for (ptrdiff_t i = 0; i < length; i++) line[i] += weights[tap] * (above[i] + below[i]);
    }
}

VECTORIZED static void blur_horizontal(const float *line, ptrdiff_t length, int channels,
                                       const float *weights, ptrdiff_t radius,
                                       float *restrict sums, uint8_t *restrict output) {
    for (ptrdiff_t i = 0; i < length; i++) sums[i] = 0.5f + weights[0] * line[i];
    for (ptrdiff_t tap = 1; tap <= radius; tap++) {
        const float *left = line - tap * channels, *right = line + tap * channels;
        for (ptrdiff_t i = 0; i < length; i++) sums[i] += weights[tap] * (left[i] + right[i]);
    }
    for (ptrdiff_t i = 0; i < length; i++) output[i] = to_byte(sums[i]);
}

bool blur_image(ImagePair pair, const float *weights, ptrdiff_t radius) {
    int channels = pair.channels;
    ptrdiff_t length = pair.width * channels, margin = radius * channels;
    float *sums = malloc(2 * (length + margin) * sizeof(float));
    if (!sums) return false;
    float *line = sums + length + margin;
    for (ptrdiff_t y = 0; y < pair.height; y++) {
        blur_vertical(pair, y, weights, radius, line);
        for (ptrdiff_t tap = 1; tap <= radius; tap++) {
            ptrdiff_t beyond = pair.width - 1 + tap;
            const float *left = line + reflect(-tap, pair.width) * channels;
            const float *right = line + reflect(beyond, pair.width) * channels;
            for (int c = 0; c < channels; c++) {
                line[c - tap * channels] = left[c];
                line[c + beyond * channels] = right[c];
            }
        }
        blur_horizontal(line, length, channels, weights, radius, sums, pair.output + y * length);
    }
    free(sums);
    return true;
}
