/* Resampling one image, in a horizontal pass and then a vertical pass.
 *
 * SIMD is good at summing whole lines and bad at summing neighbours within a line. So the
 * horizontal pass transposes a band of rows, sums its columns as lines, and transposes it back.
 * Writing the columns in a different order flips the image or splits its channels at no cost. The
 * vertical pass produces a strip of rows at a time, and converts the strip to the output type
 * while it is still in the CPU cache. */
#include "kernel.h"

/* A crop mostly waits for memory, and short strips let its reads and writes overlap. A resize
 * mostly computes, and longer strips save calls. */
enum { CROP_STRIP_PIXELS = 512, RESIZE_STRIP_PIXELS = 2048, MIN_STRIP_ROWS = 2, PREFETCH_ROWS = 6 };

/* Prefetches a row explicitly, because a crop's rows are too short and far apart for the hardware
 * prefetcher. Inlining is forced because GCC drops calls to a function that only prefetches. */
static inline __attribute__((always_inline)) void prefetch(const uint8_t *row, ptrdiff_t length) {
    for (ptrdiff_t at = 0; at < length; at += CACHE_LINE) __builtin_prefetch(row + at);
    __builtin_prefetch(row + length - 1);
}

static int plane_count(const Job *job) { return job->planar ? job->channels : 1; }

/* A narrow image gets more rows per strip, or the cost of the calls would dominate. */
static ptrdiff_t strip_rows(const Job *job, ptrdiff_t pixels) {
    return larger(MIN_STRIP_ROWS, pixels / job->x.output_size);
}

/* The elements in one row of one plane. */
static ptrdiff_t row_length(const Job *job) {
    return job->x.output_size * (job->planar ? 1 : job->channels);
}

static void write_strip(const Job *job, const Backend *backend, const uint8_t *strip, int plane,
                        ptrdiff_t top, ptrdiff_t rows) {
    Conversion conversion = {job->type, job->planar ? 1 : job->channels, job->scale + plane,
                             job->shift + plane, job->is_batch};
    ptrdiff_t offset = (plane * job->y.output_size + top) * row_length(job);
    backend->convert(conversion, strip, rows * row_length(job), job->output + offset * job->type);
}

static bool crop(const Job *job, const Backend *backend) {
    ptrdiff_t height = job->y.output_size, step = strip_rows(job, CROP_STRIP_PIXELS);
    ptrdiff_t plane_stride = step * row_length(job);
    uint8_t *strip = scratch_reserve(SCRATCH_PIXELS, plane_count(job) * plane_stride);
    if (!strip) return false;

    ptrdiff_t first_row = (ptrdiff_t)job->y.begin + (job->y.flip ? height - 1 : 0);
    ptrdiff_t stride = job->y.flip ? -job->source_stride : job->source_stride;
    const uint8_t *corner =
        job->source + first_row * job->source_stride + (ptrdiff_t)job->x.begin * job->channels;
    for (ptrdiff_t top = 0; top < height; top += step) {
        ptrdiff_t rows = smaller(step, height - top);
        backend->arrange(job, corner + top * stride, stride, rows, strip, plane_stride);
        ptrdiff_t ahead = top + PREFETCH_ROWS;
        for (ptrdiff_t row = ahead; row < smaller(ahead + rows, height); row++)
            prefetch(corner + row * stride, job->x.output_size * job->channels);
        for (int plane = 0; plane < plane_count(job); plane++)
            write_strip(job, backend, strip + plane * plane_stride, plane, top, rows);
    }
    return true;
}

typedef struct {
    Axis x, y;
    uint8_t *columns;  /* a band of the source, transposed */
    uint8_t *filtered; /* that band at the output's width, still transposed */
    uint8_t *middle;   /* the horizontal pass's result; if planar, each row is R..., G..., B... */
    uint8_t *strip;
    ptrdiff_t middle_stride;
} Workspace;

static bool init_workspace(const Job *job, const Axes *axes, Workspace *work) {
    work->x = axes->x, work->y = axes->y;
    work->middle_stride = round_up(job->x.output_size * job->channels, CHUNK);
    size_t columns = (work->x.span + 1) * job->channels * CHUNK;
    size_t filtered = work->middle_stride * CHUNK;
    size_t middle = (round_up(work->y.span, CHUNK) + 1) * work->middle_stride + CHUNK;
    size_t strip = strip_rows(job, RESIZE_STRIP_PIXELS) * row_length(job) + CHUNK;
    work->columns = scratch_reserve(SCRATCH_PIXELS, columns + filtered + middle + strip);
    if (!work->columns) return false;
    work->filtered = work->columns + columns;
    work->middle = work->filtered + filtered;
    work->strip = work->middle + middle;
    return true;
}

static void horizontal_pass(const Job *job, const Backend *backend, const Workspace *work) {
    const uint8_t *corner =
        job->source + work->y.first * job->source_stride + work->x.first * job->channels;
    Blend blend = {
        .rounding = work->x.rounding,
        .lines = work->columns,
        .line_stride = job->channels * CHUNK,
        .chunks = job->channels,
        .output_stride = job->planar ? CHUNK : job->channels * CHUNK,
        .output_chunk_stride = job->planar ? job->x.output_size * CHUNK : CHUNK,
    };
    ptrdiff_t length = work->x.span * job->channels, width = job->x.output_size;
    for (ptrdiff_t row = 0; row < smaller(CHUNK, work->y.span); row++)
        prefetch(corner + row * job->source_stride, length);
    for (ptrdiff_t top = 0; top < work->y.span; top += CHUNK) {
        const uint8_t *rows[CHUNK];
        for (int row = 0; row < CHUNK; row++) /* Pad the last band with the last row. */
            rows[row] = corner + smaller(top + row, work->y.span - 1) * job->source_stride;
        backend->to_columns(rows, length, work->columns);
        /* Prefetch the next band a row at a time, overlapped with this band's arithmetic. */
        for (int part = 0; part < CHUNK; part++) {
            if (top + CHUNK + part < work->y.span)
                prefetch(corner + (top + CHUNK + part) * job->source_stride, length);
            ptrdiff_t left = width * part / CHUNK;
            blend.taps = work->x.taps + left;
            blend.count = width * (part + 1) / CHUNK - left;
            blend.output = work->filtered + left * blend.output_stride;
            backend->blend(&blend);
        }
        backend->to_rows(work->filtered, work->middle_stride,
                         work->middle + top * work->middle_stride, work->middle_stride);
    }
}

static void vertical_pass(const Job *job, const Backend *backend, const Workspace *work) {
    ptrdiff_t length = row_length(job), height = job->y.output_size;
    ptrdiff_t step = strip_rows(job, RESIZE_STRIP_PIXELS);
    for (ptrdiff_t top = 0; top < height; top += step) {
        ptrdiff_t rows = smaller(step, height - top);
        for (int plane = 0; plane < plane_count(job); plane++) {
            backend->blend(&(Blend){
                .taps = work->y.taps + top,
                .count = rows,
                .rounding = work->y.rounding,
                .lines = work->middle + plane * length,
                .line_stride = work->middle_stride,
                .chunks = round_up(length, CHUNK) / CHUNK,
                .output = work->strip,
                .output_stride = length,
                .output_chunk_stride = CHUNK,
            });
            write_strip(job, backend, work->strip, plane, top, rows);
        }
    }
}

bool resample_image(Job *job, const Axes *axes, const Backend *backend) {
    if (job->padding != NO_PADDING && !pad_source(job)) return false;
    if (!axes->x.taps) return crop(job, backend);
    Workspace work;
    if (!init_workspace(job, axes, &work)) return false;
    horizontal_pass(job, backend, &work);
    vertical_pass(job, backend, &work);
    return true;
}
