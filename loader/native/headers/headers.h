/* Fast recognition of passthrough files: JPEGs that can go to DALI unchanged, and PNGs that only
 * need their optional chunks removed. Other files are handled by jpeg.py and passthrough.py, which
 * must give the same result for every file accepted here. */
#ifndef FEEDLINE_HEADERS_H
#define FEEDLINE_HEADERS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef struct {
    const uint8_t *data;
    size_t size;
} Bytes;

typedef struct {
    uint32_t height, width;
    int orientation; /* from EXIF: 2 to 8 if the stored pixels must be flipped or turned */
} Size;

/* For a passthrough file, these set the decoded size and return true. */
bool is_passthrough_jpeg(Bytes file, bool exif, Size *size);
bool is_passthrough_png(Bytes file, bool exif, bool grey, Size *size, bool *has_optional_chunks);

/* Copies a passthrough PNG without its optional chunks, and returns the copy's size.
 * `stripped` must have room for the whole file. */
size_t strip_png(Bytes file, uint8_t *stripped);

#define STARTS_WITH(bytes, literal) \
    ((bytes).size >= sizeof(literal) - 1 && !memcmp((bytes).data, literal, sizeof(literal) - 1))

static inline Bytes skip(Bytes bytes, size_t count) {
    return (Bytes){bytes.data + count, bytes.size - count};
}

static inline uint32_t big16(const uint8_t *at) { return (uint32_t)at[0] << 8 | at[1]; }
static inline uint32_t big32(const uint8_t *at) { return big16(at) << 16 | big16(at + 2); }
static inline uint32_t little16(const uint8_t *at) { return (uint32_t)at[1] << 8 | at[0]; }
static inline uint32_t little32(const uint8_t *at) { return little16(at + 2) << 16 | little16(at); }

#endif
