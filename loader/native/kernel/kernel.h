/* The image operations of the tuned CPU engine. Nothing declared here uses Python. */
#ifndef FEEDLINE_KERNEL_H
#define FEEDLINE_KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

/* VECTORIZED compiles a function with and without AVX2, with identical results. The version that
 * suits the processor is selected when the module loads. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED
#endif

enum {
    MAX_CHANNELS = 3,
    MAX_SIDE = 1 << 30, /* keeps every product of sizes within 64 bits */
    CACHE_LINE = 64,
    CHUNK = 32,         /* bytes filtered at once, and source rows transposed at once (a band) */
    WEIGHT_BITS = 22,   /* the same precision as Pillow, so that results match exactly */
    LOW_BITS = 16,
    HIGH_BITS = WEIGHT_BITS - LOW_BITS,
};

typedef enum { NEAREST, BILINEAR, BICUBIC, BILINEAR_OPENCV } Filter;

/* What lies outside the source. The modes are those of numpy.pad. */
typedef enum { NO_PADDING, CONSTANT, EDGE, REFLECT, SYMMETRIC } Padding;

/* Each value is the element's size in bytes. */
typedef enum { UINT8 = 1, FLOAT16 = 2, FLOAT32 = 4 } ElementType;

/* How one axis of the source maps to the output. 0 <= begin <= end <= source_size, unless the job
 * has padding: the extent is then a plain crop that may lie anywhere. */
typedef struct {
    ptrdiff_t source_size, output_size;
    double begin, end;
    bool flip;
} Extent;

typedef struct {
    const uint8_t *source;
    ptrdiff_t source_stride;
    uint8_t *output;
    ElementType type;
    Extent x, y;
    int channels;
    bool planar;
    bool is_batch; /* the output is part of a whole batch, and so will not be read again soon */
    Filter filter;
    Padding padding;
    uint8_t fill[MAX_CHANNELS];
    float scale[MAX_CHANNELS], shift[MAX_CHANNELS];
} Job;

/* A tap is one source position that the filter reads. These are the weights of two neighbouring
 * taps, each split as (high << LOW_BITS) + low. */
typedef struct {
    int8_t high[4]; /* stored twice, because 32-bit values are the cheapest to broadcast */
    int16_t low[2];
} WeightPair;

/* The source positions that one output position reads. An odd count is padded with weight 0. */
typedef struct {
    int32_t start, count; /* start is relative to Axis.first */
    const WeightPair *weights;
} Taps;

typedef struct {
    Taps *taps;            /* one per output position, in reverse order if Extent.flip is set */
    ptrdiff_t first, span; /* the part of the source that any tap reads */
    int16_t rounding;      /* each weighted sum starts at rounding << LOW_BITS */
} Axis;

typedef struct {
    Axis x, y;
} Axes;

/* Weighted sums of lines of bytes. Input and output must be scratch memory, because whole chunks
 * are read and written, and the line after the last tap may be read. */
typedef struct {
    const Taps *taps;
    ptrdiff_t count;
    int16_t rounding;
    const uint8_t *lines;
    ptrdiff_t line_stride, chunks;
    uint8_t *output;
    ptrdiff_t output_stride, output_chunk_stride;
} Blend;

/* Element i becomes byte * scale[i % period] + shift[i % period]. */
typedef struct {
    ElementType type;
    int period;
    const float *scale, *shift;
    bool is_batch;
} Conversion;

/* The inner loops. Every backend gives the same bytes. */
typedef struct {
    const char *name;
    /* columns[i * CHUNK + r] = rows[r][i], for CHUNK rows and i < length. */
    void (*to_columns)(const uint8_t *const *rows, ptrdiff_t length, uint8_t *columns);
    /* The inverse of to_columns. The length is a multiple of CHUNK. */
    void (*to_rows)(const uint8_t *columns, ptrdiff_t length, uint8_t *rows, ptrdiff_t stride);
    void (*blend)(const Blend *blend);
    /* Copies `count` rows of job->x.output_size pixels. Mirrors them if job->x.flip is set, and
     * splits their channels into planes if job->planar is set. */
    void (*arrange)(const Job *job, const uint8_t *rows, ptrdiff_t stride, ptrdiff_t count,
                    uint8_t *output, ptrdiff_t plane_stride);
    void (*convert)(Conversion conversion, const uint8_t *bytes, ptrdiff_t count, uint8_t *output);
    /* Makes the output of convert visible to other threads. */
    void (*flush)(void);
} Backend;

extern const Backend portable_backend;
/* NULL where the processor lacks AVX2 or F16C. */
const Backend *avx2_backend(void);

/* Whether the extent selects whole pixels, one for each output position. */
bool is_plain_crop(Extent extent);

/* A job that resizes nothing gets axes that have no taps and span its whole source. The taps are in
 * scratch memory. Returns false if out of memory. */
bool plan_axes(const Job *job, Axes *axes);

typedef enum {
    SCRATCH_AXES,
    SCRATCH_CANVAS,
    SCRATCH_PIXELS,
    SCRATCH_FILE,
    SCRATCH_DECODED,
    SCRATCH_KINDS,
} ScratchKind;

bool scratch_init(void);
/* This thread's buffer, valid until the same kind is reserved again. NULL if out of memory. */
uint8_t *scratch_reserve(ScratchKind kind, size_t bytes);
void scratch_trim(void);

/* Copies the job's crop, padding included, into scratch memory, and makes that copy the job's
 * source. Returns false if out of memory. */
bool pad_source(Job *job);

/* Resizes or pads, flips and normalizes one image, and writes it channels first if job->planar is
 * set. Returns false if out of memory. */
bool resample_image(Job *job, const Axes *axes, const Backend *backend);

typedef enum { BLACK, GREY, MEAN_GREY } BlendBase;

/* Two contiguous images that have the same shape and do not overlap. */
typedef struct {
    const uint8_t *source;
    uint8_t *output;
    ptrdiff_t height, width;
    int channels;
} ImagePair;

void blend_image(ImagePair pair, BlendBase base, float factor);
void spread_levels(ImagePair pair, bool equalizes);
void sharpen_image(ImagePair pair, float factor);
void rotate_hue(ImagePair pair, float turn);
/* weights[d] applies to pixels at distance d, from 0 to radius. Returns false if out of memory. */
bool blur_image(ImagePair pair, const float *weights, ptrdiff_t radius);
/* Each output point (x, y) shows the source at matrix * (x, y, 1), or `fill` if that is outside. */
void warp_image(ImagePair pair, const double matrix[6], bool is_bicubic, const uint8_t *fill);

static inline int imin(int a, int b) { return a < b ? a : b; }
static inline int imax(int a, int b) { return a > b ? a : b; }
static inline uint8_t to_byte(float value) { return (uint8_t)imin(imax((int)value, 0), 255); }
static inline ptrdiff_t smaller(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
static inline ptrdiff_t larger(ptrdiff_t a, ptrdiff_t b) { return a > b ? a : b; }
static inline ptrdiff_t round_up(ptrdiff_t n, ptrdiff_t unit) {
    return (n + unit - 1) / unit * unit;
}

#pragma GCC visibility pop

#endif
