#include "read.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
    const char *path; /* NULL if the file is already open */
    int fd;
    Extent extent;
    Bytes content;
    bool is_read;
} Row;

typedef struct {
    Roots roots;
    uint8_t *free, *end;
    int64_t max_row_bytes, bytes_left;
    Row *rows;
    Py_ssize_t row_count, column_count;
    Bytes *keys;       /* one per column, or NULL if the rows are not records */
    Feature *features; /* [row][column] */
    int64_t *sizes;    /* [column][row][2] */
} Batch;

static long long nanoseconds(struct timespec time) {
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static bool fits_nanoseconds(struct timespec time) {
    return time.tv_sec >= 0 && time.tv_sec < LLONG_MAX / 1000000000;
}

static bool has_mtime(int fd, int64_t mtime_ns) {
    struct stat status;
    return !fstat(fd, &status) && fits_nanoseconds(status.st_mtim) &&
           nanoseconds(status.st_mtim) == mtime_ns;
}

/* Of a record, the content is the payload. */
static bool read_content(Batch *batch, Row *row, int fd) {
    Extent *extent = &row->extent;
    if (row->path || extent->length < 0) {
        struct stat status;
        if (fstat(fd, &status) || !S_ISREG(status.st_mode)) return false;
        if (extent->length < 0) extent->length = status.st_size;
    }
    if (extent->length > batch->max_row_bytes || extent->length > batch->bytes_left ||
        extent->length > batch->end - batch->free - CACHE_LINE)
        return false;
    if (batch->keys) {
        if (!read_record(fd, *extent, batch->free, &row->content)) return false;
    } else {
        uint8_t *to = aligned_like(batch->free, extent->offset);
        row->content = (Bytes){to, (size_t)extent->length};
        if (!read_exactly(fd, to, row->content.size, extent->offset)) return false;
        if (extent->checksum && !has_mtime(fd, extent->checksum)) return false;
    }
    batch->free += row->content.data + row->content.size - batch->free;
    return true;
}

/* Notes an image's size only if the file can go to the decoder unchanged, and has that size,
 * whatever the options of `Decode` are. */
static void note_size(Batch *batch, Py_ssize_t column, Py_ssize_t index, Bytes file) {
    Size size;
    bool has_optional_chunks = false;
    if ((is_passthrough_jpeg(file, true, &size) && size.orientation < 5) ||
        (is_passthrough_png(file, true, true, &size, &has_optional_chunks) &&
         !has_optional_chunks)) {
        int64_t *pair = batch->sizes + 2 * (column * batch->row_count + index);
        pair[0] = size.height;
        pair[1] = size.width;
    }
}

static bool read_row(Batch *batch, Py_ssize_t index) {
    Row *row = &batch->rows[index];
    /* O_NONBLOCK stops a FIFO from waiting for a writer. */
    const int flags = O_RDONLY | O_NONBLOCK | O_NOCTTY;
    const int fd = row->path ? open_inside(batch->roots, row->path, flags) : row->fd;
    if (fd < 0) return false;
    const bool has_content = read_content(batch, row, fd);
    if (row->path) close(fd);
    if (!has_content) return false;
    if (batch->keys) {
        Feature *features = batch->features + index * batch->column_count;
        if (!find_features(row->content, batch->keys, features, batch->column_count)) return false;
        for (Py_ssize_t column = 0; column < batch->column_count; column++)
            note_size(batch, column, index, sole_bytes(features[column]));
    } else {
        note_size(batch, 0, index, row->content);
    }
    batch->bytes_left -= row->extent.length;
    return true;
}

static void *allocate(Py_ssize_t count, size_t size) {
    void *memory = PyMem_Calloc((size_t)count, size);
    return memory ? memory : PyErr_NoMemory();
}

/* The parse functions borrow the strings in a tuple. The caller frees the array, even on error. */
static bool parse_roots(PyObject *prefixes, Roots *roots) {
    roots->count = PyTuple_GET_SIZE(prefixes);
    if (!(roots->prefixes = allocate(roots->count, sizeof(char *)))) return false;
    for (Py_ssize_t index = 0; index < roots->count; index++)
        if (!(roots->prefixes[index] = PyBytes_AsString(PyTuple_GET_ITEM(prefixes, index))))
            return false;
    return true;
}

static bool parse_keys(PyObject *keys, Bytes **parsed) {
    if (!(*parsed = allocate(PyTuple_GET_SIZE(keys), sizeof(Bytes)))) return false;
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(keys); index++) {
        Py_ssize_t size;
        const char *key = PyUnicode_AsUTF8AndSize(PyTuple_GET_ITEM(keys, index), &size);
        if (!key) return false;
        (*parsed)[index] = (Bytes){(const uint8_t *)key, (size_t)size};
    }
    return true;
}

/* A path that holds a NUL becomes "", which is never opened. */
static const char *path_of(PyObject *bytes) {
    const char *path = PyBytes_AS_STRING(bytes);
    return strlen(path) == (size_t)PyBytes_GET_SIZE(bytes) ? path : "";
}

static bool parse_rows(PyObject *files, const Extent *extents, Row **rows) {
    if (!(*rows = allocate(PyTuple_GET_SIZE(files), sizeof(Row)))) return false;
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(files); index++) {
        PyObject *file = PyTuple_GET_ITEM(files, index);
        Row *row = &(*rows)[index];
        row->extent = extents[index];
        if (PyBytes_Check(file))
            row->path = path_of(file);
        else if ((row->fd = PyObject_AsFileDescriptor(file)) < 0)
            return false;
    }
    return true;
}

/* Steals `item`. If that is NULL, releases the list and sets it to NULL too. */
static void set_item(PyObject **list, Py_ssize_t index, PyObject *item) {
    if (item)
        PyList_SET_ITEM(*list, index, item);
    else
        Py_CLEAR(*list);
}

static PyObject *column_of(const Batch *batch, Py_ssize_t column, PyObject *memory) {
    PyObject *values = PyList_New(batch->row_count);
    for (Py_ssize_t index = 0; values && index < batch->row_count; index++) {
        const Row *row = &batch->rows[index];
        const Py_ssize_t cell = index * batch->column_count + column;
        set_item(&values, index,
                 !row->is_read ? Py_NewRef(Py_None)
                 : batch->keys ? feature_value(batch->features[cell], memory)
                               : slice_of(memory, row->content));
    }
    return values;
}

static bool has_only_images(const Batch *batch, Py_ssize_t column) {
    for (Py_ssize_t index = 0; index < batch->row_count; index++)
        if (!batch->sizes[2 * (column * batch->row_count + index)]) return false;
    return batch->row_count;
}

/* The `slices` of a `Blobs`, for a column that holds one byte string in every row. */
static PyObject *slices_of(const Batch *batch, Py_ssize_t column, PyObject *memory) {
    const uint8_t *base = PyMemoryView_GET_BUFFER(memory)->buf;
    PyObject *slices = PyBytes_FromStringAndSize(NULL, batch->row_count * sizeof(Slice));
    for (Py_ssize_t index = 0; slices && index < batch->row_count; index++) {
        const Py_ssize_t cell = index * batch->column_count + column;
        const Bytes file = batch->keys ? sole_bytes(batch->features[cell]) : batch->rows[index].content;
        ((Slice *)PyBytes_AS_STRING(slices))[index] = (Slice){file.data - base, file.size};
    }
    return slices;
}

static PyObject *read_batch(Batch *batch, PyObject *memory) {
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t index = 0; index < batch->row_count; index++)
        batch->rows[index].is_read = read_row(batch, index);
    Py_END_ALLOW_THREADS
    PyObject *unread = PyList_New(0);
    for (Py_ssize_t index = 0; unread && index < batch->row_count; index++) {
        if (batch->rows[index].is_read) continue;
        PyObject *number = PyLong_FromSsize_t(index);
        if (!number || PyList_Append(unread, number)) Py_CLEAR(unread);
        Py_XDECREF(number);
    }
    if (!unread) return NULL;
    PyObject *columns = PyList_New(batch->column_count);
    const Py_ssize_t rows = batch->row_count, stride = batch->column_count;
    const bool has_all_records = batch->keys && !PyList_GET_SIZE(unread);
    for (Py_ssize_t column = 0; columns && column < batch->column_count; column++)
        set_item(&columns, column,
                 has_only_images(batch, column) ? slices_of(batch, column, memory)
                 : has_all_records && have_one_shape(batch->features + column, rows, stride)
                     ? joined_numbers(batch->features + column, rows, stride)
                     : column_of(batch, column, memory));
    return Py_BuildValue("NNL", columns, unread, (long long)batch->bytes_left);
}

static PyObject *read_into(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *memory, *files, *keys, *prefixes, *result = NULL;
    Py_buffer sizes, extents;
    long long max_row_bytes, max_bytes;
    if (!PyArg_ParseTuple(args, "O!w*O!y*OO!LL", &PyMemoryView_Type, &memory, &sizes,
                          &PyTuple_Type, &files, &extents, &keys, &PyTuple_Type, &prefixes,
                          &max_row_bytes, &max_bytes))
        return NULL;
    const bool are_records = PyTuple_Check(keys);
    const Py_ssize_t rows = PyTuple_GET_SIZE(files);
    const Py_ssize_t columns = are_records ? PyTuple_GET_SIZE(keys) : 1;
    Batch batch = {.max_row_bytes = max_row_bytes, .bytes_left = max_bytes, .row_count = rows,
                   .column_count = columns, .sizes = sizes.buf};
    Py_buffer buffer = {0};
    if (extents.len != rows * (Py_ssize_t)sizeof(Extent) ||
        sizes.len != columns * rows * 2 * (Py_ssize_t)sizeof(int64_t)) {
        PyErr_SetString(PyExc_ValueError, "spans or sizes has the wrong shape or type");
    } else if (!PyObject_GetBuffer(memory, &buffer, PyBUF_WRITABLE) &&
               parse_roots(prefixes, &batch.roots) && parse_rows(files, extents.buf, &batch.rows) &&
               (!are_records || (parse_keys(keys, &batch.keys) &&
                                 (batch.features = allocate(rows * columns, sizeof(Feature)))))) {
        batch.free = buffer.buf;
        batch.end = batch.free + buffer.len;
        result = read_batch(&batch, memory);
    }
    PyMem_Free(batch.roots.prefixes);
    PyMem_Free(batch.rows);
    PyMem_Free(batch.keys);
    PyMem_Free(batch.features);
    PyBuffer_Release(&buffer);
    PyBuffer_Release(&extents);
    PyBuffer_Release(&sizes);
    return result;
}

static PyObject *fast_feature_values(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *payload, *keys, *values = NULL;
    if (!PyArg_ParseTuple(args, "O!O!", &PyMemoryView_Type, &payload, &PyTuple_Type, &keys))
        return NULL;
    const Py_ssize_t count = PyTuple_GET_SIZE(keys);
    Py_buffer view = {0};
    Bytes *parsed = NULL;
    Feature *features = allocate(count, sizeof(Feature));
    if (features && parse_keys(keys, &parsed) && !PyObject_GetBuffer(payload, &view, PyBUF_SIMPLE)) {
        const bool found = find_features((Bytes){view.buf, view.len}, parsed, features, count);
        values = found ? PyList_New(count) : Py_NewRef(Py_None);
        for (Py_ssize_t index = 0; found && values && index < count; index++)
            set_item(&values, index, feature_value(features[index], payload));
    }
    PyBuffer_Release(&view);
    PyMem_Free(parsed);
    PyMem_Free(features);
    return values;
}

static PyObject *fast_version(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *bytes, *prefixes;
    if (!PyArg_ParseTuple(args, "SO!", &bytes, &PyTuple_Type, &prefixes)) return NULL;
    Roots roots;
    struct stat status;
    bool found = false;
    if (parse_roots(prefixes, &roots)) {
        const char *path = path_of(bytes);
        Py_BEGIN_ALLOW_THREADS
        const int fd = open_inside(roots, path, O_PATH);
        found = fd >= 0 && !fstat(fd, &status);
        if (fd >= 0) close(fd);
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(roots.prefixes);
    if (!found || !fits_nanoseconds(status.st_mtim) || !fits_nanoseconds(status.st_ctim))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    return Py_BuildValue("KLLL", (unsigned long long)status.st_ino, (long long)status.st_size,
                         nanoseconds(status.st_mtim), nanoseconds(status.st_ctim));
}

/* _read.pyi documents these. */
static PyMethodDef methods[] = {
    {"read_into", read_into, METH_VARARGS, NULL},
    {"fast_feature_values", fast_feature_values, METH_VARARGS, NULL},
    {"fast_version", fast_version, METH_VARARGS, NULL},
    {"take_names", take_names, METH_VARARGS, NULL},
    {"load_libdeflate", load_libdeflate, METH_VARARGS, NULL},
    {"unzip_into", unzip_into, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_read", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__read(void) { return import_numpy() ? PyModule_Create(&definition) : NULL; }
