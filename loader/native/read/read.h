/* Reads a whole batch without the GIL: files or parts of files, TFRecord records, image sizes.
 *
 * This code reports no errors in the data. It leaves any row with a problem unread, and Python
 * then reads that row and alone decides what is an error. */
#ifndef FEEDLINE_READ_H
#define FEEDLINE_READ_H

#include "../blobs/blobs.h"

enum { CACHE_LINE = 64 };

/* A row of the `spans` array. A negative length stands for the whole file. Unless the rows are
 * records, a `checksum` other than 0 is the modification time that the file must have. */
typedef struct {
    int64_t offset, length, checksum;
} Extent;

/* The next address that is aligned like `offset`, which is where the kernel copies fastest. */
static inline uint8_t *aligned_like(uint8_t *at, int64_t offset) {
    return at + ((uint64_t)offset - (uintptr_t)at) % CACHE_LINE;
}

/* files.c */

typedef struct {
    const char **prefixes; /* each root's real path, ending in a slash */
    Py_ssize_t count;
} Roots;

/* Returns -1 unless `path` is absolute and leads to something inside the roots. */
int open_inside(Roots roots, const char *path, int flags);
bool read_exactly(int fd, uint8_t *to, size_t size, int64_t offset);

/* names.c: a function of the module */

PyObject *take_names(PyObject *module, PyObject *args);

/* record.c */

/* Reads a TFRecord record's payload, if its checksums are right and match the extent's. `to` must
 * have room for the record and CACHE_LINE more bytes. */
bool read_record(int fd, Extent extent, uint8_t *to, Bytes *payload);

/* zip.c: functions of the module */

PyObject *load_libdeflate(PyObject *module, PyObject *args);
PyObject *unzip_into(PyObject *module, PyObject *args);

/* example.c */

typedef struct {
    const uint8_t *at, *end;
} Span;

typedef struct {
    int kind; /* 0 if the feature is absent */
    Span values;
    Py_ssize_t count;
} Feature;

bool import_numpy(void);
/* Fills in the feature of each key that is present. Returns false if protobuf must parse it. */
bool find_features(Bytes payload, const Bytes *keys, Feature *features, Py_ssize_t count);
/* The feature's value if that is exactly one byte string, and otherwise no bytes. */
Bytes sole_bytes(Feature feature);
/* Whether every `stride`th feature holds as many numbers as the first, of its type, and some. */
bool have_one_shape(const Feature *features, Py_ssize_t rows, Py_ssize_t stride);
/* The numbers of such features in one flat array. This function and the next need the GIL. */
PyObject *joined_numbers(const Feature *features, Py_ssize_t rows, Py_ssize_t stride);
/* The feature must lie inside `memory`, a memoryview. */
PyObject *feature_value(Feature feature, PyObject *memory);

static inline PyObject *slice_of(PyObject *memory, Bytes part) {
    Py_ssize_t start = part.data - (const uint8_t *)PyMemoryView_GET_BUFFER(memory)->buf;
    return PySequence_GetSlice(memory, start, start + (Py_ssize_t)part.size);
}

#endif
