/* Which source positions each output position reads, and with what weights.
 * The order of the floating-point operations must not change, or results differ from Pillow's. */
#include <math.h>

#include "kernel.h"

typedef struct {
    double origin, step; /* the crop box's start, and source pixels per output pixel */
    double stretch;      /* the factor by which the filter is widened to prevent aliasing */
    double support;
    ptrdiff_t max_taps; /* always an even number */
} Geometry;

static Geometry geometry_of(Extent extent, Filter filter) {
    Geometry geometry = {.origin = extent.begin, .stretch = 1};
    double length = extent.end - extent.begin;
    if (filter != BILINEAR_OPENCV) { /* Pillow holds the box in single precision. */
        geometry.origin = (float)extent.begin;
        length = (float)extent.end - (float)extent.begin;
    }
    geometry.step = length / extent.output_size;
    if ((filter == BILINEAR || filter == BICUBIC) && geometry.step > 1)
        geometry.stretch = geometry.step;
    geometry.support = (filter == BICUBIC ? 2 : 1) * geometry.stretch;
    geometry.max_taps = 2 * (ptrdiff_t)ceil(geometry.support) + 2;
    return geometry;
}

static inline double response(Filter filter, double distance) {
    double x = fabs(distance);
    if (filter != BICUBIC) return x < 1 ? 1 - x : 0;
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

static inline void set_weight(WeightPair *pairs, size_t tap, int32_t weight) {
    WeightPair *pair = &pairs[tap / 2];
    int16_t low = (int16_t)weight;
    pair->low[tap % 2] = low;
    pair->high[tap % 2] = pair->high[tap % 2 + 2] = (int8_t)((weight - low) >> LOW_BITS);
}

static Taps nearest_taps(double centre, ptrdiff_t size, WeightPair *pairs) {
    set_weight(pairs, 0, 1 << WEIGHT_BITS);
    set_weight(pairs, 1, 0);
    return (Taps){(int32_t)smaller((ptrdiff_t)centre, size - 1), 1, pairs};
}

static Taps filter_taps(const Geometry *geometry, Filter filter, double centre, ptrdiff_t size,
                        double *responses, WeightPair *pairs) {
    if (centre > size) centre = size;
    ptrdiff_t start = larger((ptrdiff_t)(centre - geometry->support + 0.5), 0);
    ptrdiff_t count = smaller((ptrdiff_t)(centre + geometry->support + 0.5), size) - start;
    double shrink = 1 / geometry->stretch, total = 0;
    for (ptrdiff_t tap = 0; tap < count; tap++)
        total += responses[tap] = response(filter, (start + tap - centre + 0.5) * shrink);
    for (ptrdiff_t tap = 0; tap < count; tap++) {
        double weight = responses[tap] / total * (1 << WEIGHT_BITS);
        set_weight(pairs, tap, (int32_t)(weight + copysign(0.5, weight)));
    }
    set_weight(pairs, count, 0);
    return (Taps){(int32_t)start, (int32_t)count, pairs};
}

static size_t axis_bytes(Extent extent, Filter filter) {
    size_t max_taps = geometry_of(extent, filter).max_taps;
    return max_taps * sizeof(double) +
           extent.output_size * (sizeof(Taps) + max_taps / 2 * sizeof(WeightPair));
}

static Axis plan_axis(Extent extent, Filter filter, void *memory) {
    Geometry geometry = geometry_of(extent, filter);
    double *responses = memory;
    Taps *all = (Taps *)(responses + geometry.max_taps);
    WeightPair *pairs = (WeightPair *)(all + extent.output_size);

    ptrdiff_t first = extent.source_size, end = 0;
    /* For NEAREST, add the step repeatedly instead of multiplying, as Pillow does. The accumulated
     * rounding error decides which pixel is read when a position falls exactly between two. */
    double position = geometry.origin + geometry.step * 0.5;
    for (ptrdiff_t i = 0; i < extent.output_size; i++, position += geometry.step) {
        double centre = geometry.origin + (i + 0.5) * geometry.step;
        Taps taps = filter == NEAREST ? nearest_taps(position, extent.source_size, pairs)
                                      : filter_taps(&geometry, filter, centre, extent.source_size,
                                                    responses, pairs);
        all[extent.flip ? extent.output_size - 1 - i : i] = taps;
        pairs += geometry.max_taps / 2;
        first = smaller(first, taps.start);
        end = larger(end, (ptrdiff_t)taps.start + taps.count);
    }
    for (ptrdiff_t i = 0; i < extent.output_size; i++) all[i].start -= (int32_t)first;
    return (Axis){all, first, end - first, 1 << (HIGH_BITS - 1)};
}

bool is_plain_crop(Extent extent) {
    return extent.begin == floor(extent.begin) && extent.end == extent.begin + extent.output_size;
}

bool plan_axes(const Job *job, Axes *axes) {
    *axes = (Axes){{.span = job->x.source_size}, {.span = job->y.source_size}};
    if (is_plain_crop(job->x) && is_plain_crop(job->y)) return true;
    size_t x_bytes = axis_bytes(job->x, job->filter);
    uint8_t *memory = scratch_reserve(SCRATCH_AXES, x_bytes + axis_bytes(job->y, job->filter));
    if (!memory) return false;
    axes->x = plan_axis(job->x, job->filter, memory);
    axes->y = plan_axis(job->y, job->filter, memory + x_bytes);
    /* OpenCV rounds once, but both passes here round. To avoid bias, the horizontal pass rounds
     * halves down and the vertical pass rounds them up. */
    if (job->filter == BILINEAR_OPENCV) axes->x.rounding--;
    return true;
}
