/* The module feedline_loader.images._splice, whose interface is described in _splice.pyi.
 * Each function takes a batch's files, and releases the GIL once for all of them. */
#include "../blobs/blobs.h"
#include "splice.h"

typedef struct {
    Blobs files, points;
    Workspace *work;
} Call;

static bool add_workspace(Call *call) {
    if (!(call->work = PyMem_Malloc(sizeof(Workspace)))) return PyErr_NoMemory();
    init_workspace(call->work);
    return true;
}

/* Returns `result`, or releases it and returns NULL if an exception is set. */
static PyObject *end_call(Call *call, PyObject *result) {
    close_blobs(&call->files);
    close_blobs(&call->points);
    if (call->work) free(call->work->bits);
    PyMem_Free(call->work);
    if (PyErr_Occurred()) Py_CLEAR(result);
    return result;
}

static bool has_rows(const Py_buffer *array, const char *name, Py_ssize_t rows, size_t row_bytes) {
    if (array->len == rows * (Py_ssize_t)row_bytes) return true;
    return PyErr_Format(PyExc_ValueError, "%s must have %zd rows of %zu bytes", name, rows,
                        row_bytes);
}

static PyObject *call_digest(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *files, *digests = NULL;
    unsigned long long seed;
    if (!PyArg_ParseTuple(args, "OK:digest", &files, &seed)) return NULL;
    Call call = {0};
    if (open_blobs(files, &call.files) &&
        (digests = PyBytes_FromStringAndSize(NULL, call.files.count * sizeof(Digest)))) {
        Digest *output = (Digest *)PyBytes_AS_STRING(digests);
        PyThreadState *thread = PyEval_SaveThread();
        for (Py_ssize_t row = 0; row < call.files.count; row++)
            output[row] = digest_of(call.files.rows[row], seed);
        PyEval_RestoreThread(thread);
    }
    return end_call(&call, digests);
}

static PyObject *scan_all(Call *call, uint8_t *outcomes, Store *store, bool may_scan) {
    const Blobs files = call->files;
    size_t total = 0;
    for (Py_ssize_t row = 0; row < files.count; row++)
        total += entry_point_bytes(files.rows[row].size);
    PyObject *points = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)total);
    PyObject *slices = points ? PyBytes_FromStringAndSize(NULL, files.count * sizeof(Slice)) : NULL;
    if (slices) {
        PyThreadState *thread = PyEval_SaveThread();
        int64_t start = 0;
        for (Py_ssize_t row = 0; row < files.count; row++) {
            EntryPoint *output = (EntryPoint *)(PyBytes_AS_STRING(points) + start);
            outcomes[row] = load_or_scan(call->work, files.rows[row], store, may_scan, output);
            const Slice slice = {start, entry_point_bytes(files.rows[row].size)}, none = {-1, 0};
            ((Slice *)PyBytes_AS_STRING(slices))[row] = outcomes[row] == INTACT ? slice : none;
            start += slice.size;
        }
        PyEval_RestoreThread(thread);
        if (memchr(outcomes, OUT_OF_MEMORY, files.count)) PyErr_NoMemory();
    }
    PyObject *result = PyErr_Occurred() ? NULL : Py_BuildValue("OOi", points, slices, store->error);
    Py_XDECREF(points);
    Py_XDECREF(slices);
    return result;
}

static PyObject *call_scan(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *files, *result = NULL;
    Py_buffer outcomes;
    Store store = {0};
    int may_scan;
    if (!PyArg_ParseTuple(args, "Ow*(iiKKK)p:scan", &files, &outcomes, &store.fd, &store.append_fd,
                          &store.seed, &store.buckets, &store.max_bytes, &may_scan))
        return NULL;
    Call call = {0};
    if (open_blobs(files, &call.files) && add_workspace(&call) &&
        has_rows(&outcomes, "outcomes", call.files.count, 1))
        result = scan_all(&call, outcomes.buf, &store, may_scan);
    PyBuffer_Release(&outcomes);
    return end_call(&call, result);
}

typedef struct {
    PyObject *output; /* NULL if the file has no entry points */
    size_t size;
} Row;

static bool prepare_row(Bytes file, Bytes points, Row *row) {
    if (points.data && points.size != entry_point_bytes(file.size))
        return PyErr_Format(PyExc_ValueError, "the entry points are not those of their file");
    if (points.size)
        row->output = PyByteArray_FromStringAndSize(NULL, file.size + EXTRA_OUTPUT_BYTES);
    return !PyErr_Occurred();
}

static void splice_row(Workspace *work, Bytes file, Bytes points, bool exif, const int64_t *window,
                       int64_t *kept, Row *row) {
    Jpeg jpeg;
    if (!row->output || parse_jpeg(file, exif, &jpeg) != INTACT) return;
    int64_t rectangle[4];
    row->size = splice_jpeg(work, &jpeg, (const EntryPoint *)points.data, window, rectangle,
                            (uint8_t *)PyByteArray_AS_STRING(row->output),
                            PyByteArray_GET_SIZE(row->output));
    if (row->size) memcpy(kept, rectangle, sizeof rectangle);
}

static PyObject *splice_all(Call *call, PyObject *list, bool exif, const int64_t *windows,
                            int64_t *kept) {
    const Blobs files = call->files, points = call->points;
    if (points.count != files.count)
        return PyErr_Format(PyExc_ValueError, "each file needs its entry points or None");
    Row *rows = PyMem_Calloc(files.count + 1, sizeof(Row));
    if (!rows) return PyErr_NoMemory();
    PyObject *results = PyList_GetSlice(list, 0, files.count);
    bool ok = results;
    for (Py_ssize_t i = 0; ok && i < files.count; i++)
        ok = prepare_row(files.rows[i], points.rows[i], &rows[i]);
    if (ok) {
        PyThreadState *thread = PyEval_SaveThread();
        for (Py_ssize_t i = 0; i < files.count; i++)
            splice_row(call->work, files.rows[i], points.rows[i], exif, windows + 4 * i,
                       kept + 4 * i, &rows[i]);
        PyEval_RestoreThread(thread);
    }
    for (Py_ssize_t i = 0; i < files.count; i++) {
        if (rows[i].size && !PyByteArray_Resize(rows[i].output, (Py_ssize_t)rows[i].size))
            PyList_SetItem(results, i, Py_NewRef(rows[i].output));
        Py_XDECREF(rows[i].output);
    }
    PyMem_Free(rows);
    return results;
}

static PyObject *call_splice(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *list, *points, *results = NULL;
    Py_buffer windows, kept;
    int exif;
    if (!PyArg_ParseTuple(args, "O!Oy*pw*:splice", &PyList_Type, &list, &points, &windows, &exif,
                          &kept))
        return NULL;
    Call call = {0};
    if (open_blobs(list, &call.files) && open_blobs(points, &call.points) && add_workspace(&call) &&
        has_rows(&windows, "windows", call.files.count, 4 * sizeof(int64_t)) &&
        has_rows(&kept, "kept", call.files.count, 4 * sizeof(int64_t)))
        results = splice_all(&call, list, exif, windows.buf, kept.buf);
    PyBuffer_Release(&kept);
    PyBuffer_Release(&windows);
    return end_call(&call, results);
}

static PyMethodDef methods[] = {
    {"digest", call_digest, METH_VARARGS, "Hash each file."},
    {"scan", call_scan, METH_VARARGS, "Check each JPEG's coded data, and find its entry points."},
    {"splice", call_splice, METH_VARARGS, "Cut each JPEG down to a window, without decoding it."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_splice",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__splice(void) { return PyModuleDef_Init(&definition); }
