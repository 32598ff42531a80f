/* Unpacks zip members and checks their CRCs, with the libdeflate in the `deflate` package. */
#include "read.h"

#include <dlfcn.h>

enum { STORED = 0, DEFLATED = 8, HEADER_BYTES = 30 };

static struct {
    void *(*alloc_decompressor)(void);
    void (*free_decompressor)(void *);
    int (*deflate_decompress)(void *, const void *, size_t, void *, size_t, size_t *);
    uint32_t (*crc32)(uint32_t, const void *, size_t);
} library;

/* A row of the `entries` array. */
typedef struct {
    int64_t method, packed_size, size, crc;
} Entry;

typedef struct {
    Bytes stored; /* starts with the member's local header; no data if the row is to be skipped */
    Bytes content; /* no data unless it is intact */
} Member;

PyObject *load_libdeflate(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *path;
    if (!PyArg_ParseTuple(args, "y", &path)) return NULL;
    void *handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
#define FIND(name) (*(void **)&library.name = dlsym(handle, "libdeflate_" #name))
    return PyBool_FromLong(handle && FIND(alloc_decompressor) && FIND(free_decompressor) &&
                           FIND(deflate_decompress) && FIND(crc32));
}

/* A deflated member is written to `*room`, which then moves past it. */
static Bytes unpack(void *decompressor, Bytes stored, Entry entry, uint8_t **room, uint8_t *end) {
    const Bytes none = {0};
    if (stored.size < HEADER_BYTES || !STARTS_WITH(stored, "PK\3\4")) return none;
    const size_t start = HEADER_BYTES + little16(stored.data + 26) + little16(stored.data + 28);
    if (start > stored.size || (uint64_t)entry.packed_size > stored.size - start) return none;
    Bytes content = {stored.data + start, (size_t)entry.packed_size};
    if (entry.method == DEFLATED) {
        /* Given no place for the actual size, libdeflate fails unless it fills the output. */
        if ((uint64_t)entry.size > (uint64_t)(end - *room) ||
            library.deflate_decompress(decompressor, content.data, content.size, *room,
                                       (size_t)entry.size, NULL))
            return none;
        content = (Bytes){*room, (size_t)entry.size};
        *room += content.size;
    } else if (entry.method != STORED || entry.size != entry.packed_size) {
        return none;
    }
    return library.crc32(0, content.data, content.size) == entry.crc ? content : none;
}

static PyObject *unpack_all(PyObject *memory, PyObject *spans, const Entry *entries,
                            Member *members, void *decompressor) {
    const Py_ssize_t count = PyTuple_GET_SIZE(spans);
    /* The arguments keep the memoryviews alive while the GIL is released. */
    for (Py_ssize_t row = 0; row < count; row++) {
        PyObject *span = PyTuple_GET_ITEM(spans, row);
        if (!PyMemoryView_Check(span)) continue;
        const Py_buffer *view = PyMemoryView_GET_BUFFER(span);
        members[row].stored = (Bytes){view->buf, (size_t)view->len};
    }
    const Py_buffer *buffer = PyMemoryView_GET_BUFFER(memory);
    uint8_t *room = buffer->buf, *end = room + (buffer->readonly ? 0 : buffer->len);
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t row = 0; row < count; row++)
        members[row].content = unpack(decompressor, members[row].stored, entries[row], &room, end);
    Py_END_ALLOW_THREADS
    PyObject *values = PyList_New(count);
    for (Py_ssize_t row = 0; values && row < count; row++) {
        const Bytes content = members[row].content;
        PyObject *owner = entries[row].method == STORED ? PyTuple_GET_ITEM(spans, row) : memory;
        PyObject *value = content.data ? slice_of(owner, content) : Py_NewRef(Py_None);
        if (value)
            PyList_SET_ITEM(values, row, value);
        else
            Py_CLEAR(values);
    }
    return values;
}

PyObject *unzip_into(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *memory, *spans, *values = NULL;
    Py_buffer entries;
    if (!PyArg_ParseTuple(args, "O!O!y*", &PyMemoryView_Type, &memory, &PyTuple_Type, &spans,
                          &entries))
        return NULL;
    const Py_ssize_t count = PyTuple_GET_SIZE(spans);
    if (!library.crc32 || entries.len != count * (Py_ssize_t)sizeof(Entry)) {
        PyErr_SetString(PyExc_ValueError, "libdeflate is not loaded, or entries has the wrong shape");
    } else {
        Member *members = PyMem_Calloc((size_t)count, sizeof(Member));
        void *decompressor = library.alloc_decompressor();
        values = members && decompressor
                     ? unpack_all(memory, spans, entries.buf, members, decompressor)
                     : PyErr_NoMemory();
        if (decompressor) library.free_decompressor(decompressor);
        PyMem_Free(members);
    }
    PyBuffer_Release(&entries);
    return values;
}
