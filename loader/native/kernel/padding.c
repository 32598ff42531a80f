/* Crops that extend past their source. */
#include <string.h>

#include "kernel.h"

/* The source position whose pixel appears at `position`, for any padding but CONSTANT. */
static ptrdiff_t source_position(ptrdiff_t position, ptrdiff_t size, Padding padding) {
    if (position >= 0 && position < size) return position;
    if (padding == EDGE || size == 1) return position < 0 ? 0 : size - 1;
    /* SYMMETRIC repeats the edge pixel in each reflection, and REFLECT does not. */
    ptrdiff_t repeated = padding == SYMMETRIC, period = 2 * (size - 1 + repeated);
    ptrdiff_t phase = (position % period + period) % period;
    return phase < size ? phase : period - phase - repeated;
}

/* Fills the canvas's columns from `begin` to `end` with copies of the source's pixels. */
static void copy_columns(const Job *job, uint8_t *canvas, ptrdiff_t begin, ptrdiff_t end) {
    ptrdiff_t channels = job->channels, stride = job->x.output_size * channels;
    for (ptrdiff_t x = begin; x < end; x++) {
        ptrdiff_t column =
            source_position((ptrdiff_t)job->x.begin + x, job->x.source_size, job->padding);
        for (ptrdiff_t y = 0; y < job->y.output_size; y++) {
            ptrdiff_t row =
                source_position((ptrdiff_t)job->y.begin + y, job->y.source_size, job->padding);
            const uint8_t *pixel = job->source + row * job->source_stride + column * channels;
            for (ptrdiff_t c = 0; c < channels; c++)
                canvas[y * stride + x * channels + c] = pixel[c];
        }
    }
}

static Extent whole_output(Extent extent) {
    return (Extent){extent.output_size, extent.output_size, 0, extent.output_size, extent.flip};
}

bool pad_source(Job *job) {
    ptrdiff_t top = (ptrdiff_t)job->y.begin, height = job->y.output_size;
    ptrdiff_t left = (ptrdiff_t)job->x.begin, width = job->x.output_size;
    ptrdiff_t channels = job->channels, stride = width * channels;
    /* The canvas's columns from `begin` to `end` lie inside the source. */
    ptrdiff_t begin = smaller(larger(-left, 0), width);
    ptrdiff_t end = larger(smaller(job->x.source_size - left, width), begin);
    if (end - begin == width && top >= 0 && top + height <= job->y.source_size) return true;

    uint8_t *canvas = scratch_reserve(SCRATCH_CANVAS, height * stride);
    if (!canvas) return false;
    if (job->padding == CONSTANT) {
        for (ptrdiff_t x = 0; x < stride; x += channels)
            for (ptrdiff_t c = 0; c < channels; c++) canvas[x + c] = job->fill[c];
        for (ptrdiff_t y = 1; y < height; y++) memcpy(canvas + y * stride, canvas, stride);
    } else {
        copy_columns(job, canvas, 0, begin);
        copy_columns(job, canvas, end, width);
    }
    for (ptrdiff_t y = 0; y < height && begin < end; y++) {
        if (job->padding == CONSTANT && (top + y < 0 || top + y >= job->y.source_size)) continue;
        ptrdiff_t row = source_position(top + y, job->y.source_size, job->padding);
        memcpy(canvas + y * stride + begin * channels,
               job->source + row * job->source_stride + (left + begin) * channels,
               (end - begin) * channels);
    }
    job->source = canvas;
    job->source_stride = stride;
    job->y = whole_output(job->y);
    job->x = whole_output(job->x);
    return true;
}
