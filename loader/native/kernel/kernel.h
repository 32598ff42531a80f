/* Resize, flip, normalize and transpose one image. Nothing declared here touches Python. */
#ifndef FEEDLINE_KERNEL_H
#define FEEDLINE_KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

enum {
    MAX_CHANNELS = 3,
    MAX_SIDE = 1 << 30, /* keeps every product of sizes within 64 bits */
    CACHE_LINE = 64,
    CHUNK = 32,         /* bytes filtered at once, and so the rows in a band */
    WEIGHT_BITS = 22,   /* Pillow's precision, which gives Pillow's bytes */
    LOW_BITS = 16,
};

typedef enum { NEAREST, BILINEAR, BICUBIC, BILINEAR_OPENCV } Filter;

/* Each value is the size of an element. */
typedef enum { UINT8 = 1, FLOAT16 = 2, FLOAT32 = 4 } ElementType;

/* How one axis of the source maps to the output. 0 <= begin <= end <= source_size. */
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
    Filter filter;
    float scale[MAX_CHANNELS], shift[MAX_CHANNELS];
} Job;

/* The weights of two neighbouring taps, each (high << LOW_BITS) + low. */
typedef struct {
    int8_t high[4]; /* the pair twice, because 32 bits are the cheapest to broadcast */
    int16_t low[2];
} WeightPair;

/* What one output position reads. An odd count is padded with a weight of zero. */
typedef struct {
    int32_t start, count; /* start counts from Axis.first */
    const WeightPair *weights;
} Taps;

typedef struct {
    Taps *taps;            /* one for each output position, already flipped */
    ptrdiff_t first, span; /* the part of the source that any tap reads */
    int16_t rounding;      /* added to each sum, in the unit of WeightPair.high */
} Axis;

/* Weighted sums of lines of bytes. Both sides are scratch memory: whole chunks are read and
 * written, and the line after the last tap may be read. */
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
} Conversion;

/* The inner loops. Every backend gives the same bytes. */
typedef struct {
    const char *name;
    /* columns[i * CHUNK + r] = rows[r][i], for CHUNK rows and i < length. */
    void (*to_columns)(const uint8_t *const *rows, ptrdiff_t length, uint8_t *columns);
    /* The reverse. The length is a multiple of CHUNK. */
    void (*to_rows)(const uint8_t *columns, ptrdiff_t length, uint8_t *rows, ptrdiff_t stride);
    void (*blend)(const Blend *blend);
    /* Copies rows of the output's width, mirrored and split into planes as the job asks. */
    void (*arrange)(const Job *job, const uint8_t *rows, ptrdiff_t stride, ptrdiff_t count,
                    uint8_t *output, ptrdiff_t plane_stride);
    void (*convert)(Conversion conversion, const uint8_t *bytes, ptrdiff_t count, uint8_t *output);
    /* Makes what convert wrote visible to other threads. */
    void (*finish)(void);
} Backend;

extern const Backend portable_backend;
/* NULL where the processor lacks AVX2 or F16C. */
const Backend *avx2_backend(void);

size_t axis_bytes(Extent extent, Filter filter);
Axis plan_axis(Extent extent, Filter filter, void *memory);

typedef enum { SCRATCH_AXES, SCRATCH_PIXELS, SCRATCH_SLOTS } ScratchSlot;

bool scratch_init(void);
/* This thread's block, valid until the slot is asked for again. NULL when memory runs out. */
uint8_t *scratch_reserve(ScratchSlot slot, size_t bytes);
void scratch_trim(void);

/* False when memory runs out. */
bool resample_image(const Job *job, const Backend *backend);

static inline ptrdiff_t smaller(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
static inline ptrdiff_t larger(ptrdiff_t a, ptrdiff_t b) { return a > b ? a : b; }
static inline ptrdiff_t round_up(ptrdiff_t n, ptrdiff_t unit) {
    return (n + unit - 1) / unit * unit;
}

#pragma GCC visibility pop

#endif
