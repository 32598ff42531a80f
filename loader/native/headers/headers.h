/* Readers that recognize ordinary files. Whatever they decline is looked at in Python, by
 * jpeg.py and png.py, which must pass unchanged every file that is accepted here. */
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
} Size;

/* Each is true, and gives the decoded size, if DALI may have the file as it is. */
bool ordinary_jpeg(Bytes file, bool exif, Size *size);
bool ordinary_png(Bytes file, bool exif, bool grey, Size *size);

#define STARTS_WITH(bytes, literal) \
    ((bytes).size >= sizeof(literal) - 1 && !memcmp((bytes).data, literal, sizeof(literal) - 1))

static inline Bytes after(Bytes bytes, size_t count)
{
    return (Bytes){bytes.data + count, bytes.size - count};
}

static inline uint32_t big16(const uint8_t *at) { return (uint32_t)at[0] << 8 | at[1]; }
static inline uint32_t big32(const uint8_t *at) { return big16(at) << 16 | big16(at + 2); }
static inline uint32_t little16(const uint8_t *at) { return (uint32_t)at[1] << 8 | at[0]; }
static inline uint32_t little32(const uint8_t *at) { return little16(at + 2) << 16 | little16(at); }

#endif
