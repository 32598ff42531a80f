/* Cutting a rectangle out of a baseline JPEG without decoding it.
 *
 * A JPEG's coded data is a sequence of MCUs (minimum coded units), each 8 to 32 pixels a side. An
 * MCU can be read only after all earlier ones, because its codes vary in length, and its DC values
 * (mean colours) are stored as differences. The scanner reads the data once and records entry
 * points: the bit position and the DC values at every few MCUs. The splicer starts from the nearest
 * entry points, and copies the MCUs of the rectangle into a smaller JPEG.
 *
 * Nothing declared here uses Python. */
#ifndef FEEDLINE_SPLICE_H
#define FEEDLINE_SPLICE_H

#include <endian.h>

#include "../headers/headers.h"

#pragma GCC visibility push(hidden)

/* The same numbers as `Outcome` in splicing.py. */
typedef enum {
    UNSUPPORTED, /* the file needs the ordinary decoder, which may still find it damaged */
    INTACT,
    NOT_SCANNED,
    BAD_TABLE,
    BAD_CODE,
    ENDS_EARLY,
    OUT_OF_MEMORY,
} Outcome;

enum { DC, AC, MAX_TABLES = 4, MAX_COMPONENTS = 3, MAX_CODE_BITS = 16, MAX_SYMBOLS = 256 };
enum { LOOKAHEAD_BITS = 11 };

typedef struct {
    Bytes frame, scan, quantization[MAX_TABLES]; /* the segments' bodies */
    Bytes huffman[2][MAX_TABLES];                /* 16 counts of codes by length, then the symbols */
    Bytes coded;                                 /* everything after the header */
    int components, blocks[MAX_COMPONENTS], table_ids[2][MAX_COMPONENTS];
    int frame_marker, orientation;
    uint32_t size[2], mcu_size[2], mcu_counts[2]; /* each is (vertical, horizontal), as stored */
    uint32_t mcus, restart_interval;              /* without restarts, the interval is `mcus` */
    uint32_t mcus_per_entry_point;
} Jpeg;

/* For each orientation, whether the upright y and x axes run opposite to the stored axes. */
static const bool FLIPPED_AXES[9][2] = {[2] = {0, 1}, [3] = {1, 1}, [4] = {1, 0},
                                        [6] = {0, 1}, [7] = {1, 1}, [8] = {1, 0}};

Outcome parse_jpeg(Bytes file, bool exif, Jpeg *jpeg);

typedef struct {
    uint8_t definition[MAX_CODE_BITS + MAX_SYMBOLS]; /* shows whether the next file can reuse it */
    size_t definition_size;
    uint16_t short_codes[1 << LOOKAHEAD_BITS]; /* length << 8 | symbol, or 0 for a longer code */
    uint32_t code_limit[MAX_CODE_BITS + 1];    /* by length: one more than the last code */
    int32_t symbol_offset[MAX_CODE_BITS + 1];  /* by length: from a code to its symbol's index */
    /* For AC tables: the sum of all symbols whose codes fit in the next n bits, at index
     * (1 << n) + those bits. Each sum is coefficients << SKIP_SHIFT | bits. */
    uint16_t skips[2 << LOOKAHEAD_BITS];
} Huffman;

/* A sum's count of coefficients also carries these flags. */
enum { SKIP_SHIFT = 6, SKIP_LONG_CODE = 256, SKIP_END_OF_BLOCK = 512 };

/* Memory that is reused from file to file. Its owner frees `bits`. */
typedef struct {
    Huffman tables[2][MAX_TABLES];
    const Huffman *table_of[2][MAX_COMPONENTS];
    uint8_t *bits; /* the coded data, without stuffed zeros and markers */
    size_t capacity;
} Workspace;

void init_workspace(Workspace *work);

/* More than the longest possible MCU, so that bounds are checked only once for each MCU. */
enum { PADDING_BYTES = 4096 };

/* Builds the file's tables, and makes `work->bits` at least `bytes` + PADDING_BYTES long. */
Outcome prepare_workspace(Workspace *work, const Jpeg *jpeg, size_t bytes);

/* Appends the coded data up to the next marker to `bits`, but stops once `*size` has reached
 * `enough`. Returns the marker, 0 if it stopped before one, or FF at the invalid FF FF 00. */
int unstuff(Bytes *coded, uint8_t *bits, size_t *size, size_t enough);

/* The state of a decoder between two MCUs. */
typedef struct {
    uint64_t position; /* in bits */
    int dc[MAX_COMPONENTS];
} Cursor;

/* The 57 or more bits from `position` on, starting at the highest bit. */
static inline uint64_t peek_bits(const uint8_t *bits, uint64_t position) {
    uint64_t word;
    memcpy(&word, bits + position / 8, sizeof word);
    return be64toh(word) << position % 8;
}

/* Each of these moves the cursor, and returns false at an invalid code. */
bool read_dc(const Workspace *work, int component, Cursor *cursor);
bool skip_ac(const Workspace *work, int component, Cursor *cursor);
bool skip_mcu(const Workspace *work, const Jpeg *jpeg, Cursor *cursor);

/* Call this before MCU number `mcu`. A restart interval begins at a whole byte, with DC values 0. */
static inline void restart_if_due(const Jpeg *jpeg, uint32_t mcu, Cursor *cursor) {
    if (mcu % jpeg->restart_interval == 0) *cursor = (Cursor){(cursor->position + 7) & ~7ull, {0}};
}

/* A cursor in 64 bits: 31 for the position, and DC_BITS for each DC value. */
typedef uint64_t EntryPoint;
enum { DC_BITS = 11, DC_OFFSET = 1 << (DC_BITS - 1), MAX_FILE_BYTES = 1 << 28 };

Cursor cursor_at(EntryPoint point);

/* Entry points take 1/16 of a file's size. A small file is decoded whole, and has none. */
static inline size_t entry_point_count(size_t file_bytes) {
    return file_bytes < 8192 || file_bytes >= MAX_FILE_BYTES ? 0 : file_bytes / 128;
}

static inline size_t entry_point_bytes(size_t file_bytes) {
    return entry_point_count(file_bytes) * sizeof(EntryPoint);
}

/* Reads every code, and fills `points`, which has room for `count` entry points. */
Outcome scan_jpeg(Workspace *work, const Jpeg *jpeg, EntryPoint *points, size_t count);

/* Room for the header and the DC codes that a spliced file has and its original lacks. */
enum { EXTRA_OUTPUT_BYTES = 1024 };

/* Writes a JPEG that holds `window` (top, left, bottom, right) and a margin, and sets `kept` to the
 * rectangle that it holds. Both are in the upright image. Returns the JPEG's size, or 0 if the file
 * must be decoded as it is. Wrong entry points cause no invalid memory access. */
size_t splice_jpeg(Workspace *work, const Jpeg *jpeg, const EntryPoint *points,
                   const int64_t window[4], int64_t kept[4], uint8_t *output, size_t capacity);

/* A contiguous image with 1 or 3 channels. */
typedef struct {
    uint8_t *data;
    size_t height, width, channels;
} Pixels;

/* Finds libjpeg among the dependencies of a shared library that is already loaded. */
bool load_libjpeg(const char *dependent);
/* Turns the image upright by its EXIF `orientation`. Returns false if libjpeg is not loaded or
 * fails, or if the upright image has another size than `pixels`. */
bool decode_jpeg(Bytes file, int orientation, Pixels pixels);

typedef struct {
    uint64_t low, high;
} Digest;

Digest digest_of(Bytes data, uint64_t seed);

/* The file of entry points, which entry_point_store.py describes. */
typedef struct {
    int fd, append_fd;
    unsigned long long seed, buckets, max_bytes;
    int error; /* the errno of a failed write */
} Store;

/* Fills `points` from the store, or else scans the file and stores them. Unless `may_scan` is set,
 * a file that is large enough to have entry points is not scanned, and nothing is stored. */
Outcome load_or_scan(Workspace *work, Bytes file, Store *store, bool may_scan, EntryPoint *points);

#pragma GCC visibility pop

#endif
