/* The module feedline_loader.engines.cpu._kernel, whose interface is described in _kernel.pyi.
 * This is the only file that uses Python. It validates the arguments, so that the rest of the
 * kernel cannot go out of bounds, and releases the GIL while pixels are processed. */
#include "../blobs/blobs.h"

#include <float.h>
#include <math.h>

#include "batch.h"

#define REJECT(...) (PyErr_Format(PyExc_ValueError, __VA_ARGS__), false)

/* How many pixels a crop box may extend past its source image, to allow for rounding errors. */
static const double MAX_OVERHANG = 0.5;

enum { MAX_WEIGHTS = 128 };

static const Backend *fastest_backend;

/* The images of one call: a tuple of arrays, or else one array with an image per row. */
typedef struct {
    PyObject *tuple;
    Py_buffer stacked;
    Py_ssize_t count;
} Images;

typedef struct {
    Images sources, outputs;
    Py_buffer windows, boxes, flips; /* flips.obj is NULL if nothing is flipped */
    Job shared;                      /* the settings that are the same for every image */
    Blobs files, entry_points;       /* used instead of `sources` if the batch has files */
    Batch batch;
} ResampleArgs;

/* These keep an item's memory alive while the GIL is released. */
typedef struct {
    Py_buffer source, output;
} Views;

static bool has_format(const Py_buffer *view, const char *code) {
    const char *format = view->format ? view->format : "B";
    if (*format == '@' || *format == '=' || *format == (PY_LITTLE_ENDIAN ? '<' : '>')) format++;
    return strcmp(format, code) == 0;
}

static bool is_valid_side(Py_ssize_t size) { return size >= 1 && size <= MAX_SIDE; }

static bool read_filter(const char *name, Filter *filter) {
    static const char *const names[] = {[NEAREST] = "nearest",
                                        [BILINEAR] = "bilinear",
                                        [BICUBIC] = "bicubic",
                                        [BILINEAR_OPENCV] = "bilinear_opencv"};
    for (*filter = 0; *filter < sizeof names / sizeof *names; ++*filter)
        if (strcmp(name, names[*filter]) == 0) return true;
    return REJECT("filter must be nearest, bilinear, bicubic or bilinear_opencv, not '%s'", name);
}

static bool read_padding(const char *name, Padding *padding) {
    static const char *const names[] = {
        [CONSTANT] = "constant", [EDGE] = "edge", [REFLECT] = "reflect", [SYMMETRIC] = "symmetric"};
    if (!name) return true;
    for (*padding = CONSTANT; *padding < sizeof names / sizeof *names; ++*padding)
        if (strcmp(name, names[*padding]) == 0) return true;
    return REJECT("padding must be constant, edge, reflect or symmetric, not '%s'", name);
}

/* A converter for "O&", from one level or a tuple of three. */
static int read_fill(PyObject *object, void *address) {
    uint8_t *fill = address;
    if (PyTuple_Check(object)) return PyArg_ParseTuple(object, "bbb", fill, fill + 1, fill + 2);
    if (!PyArg_Parse(object, "b", fill)) return false;
    fill[1] = fill[2] = fill[0];
    return true;
}

static bool read_images(PyObject *object, const char *name, Images *images) {
    if (!PyObject_CheckBuffer(object)) {
        if (!(images->tuple = PySequence_Tuple(object))) return false;
        images->count = PyTuple_GET_SIZE(images->tuple);
        return true;
    }
    if (PyObject_GetBuffer(object, &images->stacked, PyBUF_RECORDS_RO) < 0) return false;
    if (images->stacked.ndim != 4 || !images->stacked.strides)
        return REJECT("%s must be a sequence of arrays, or one array with four axes", name);
    images->count = images->stacked.shape[0];
    return true;
}

static bool get_image(const Images *images, Py_ssize_t index, Py_buffer *view) {
    if (images->tuple)
        return !PyObject_GetBuffer(PyTuple_GET_ITEM(images->tuple, index), view, PyBUF_RECORDS_RO);
    *view = images->stacked;
    view->obj = NULL; /* The stacked buffer keeps the memory alive, so releasing does nothing. */
    view->buf = (char *)view->buf + index * view->strides[0];
    view->len /= images->count;
    view->ndim--, view->shape++, view->strides++;
    return true;
}

static void release_images(Images *images) {
    Py_XDECREF(images->tuple);
    PyBuffer_Release(&images->stacked);
}

/* Reads an array with one row of parameters per image. */
static bool read_table(PyObject *object, const char *name, const char *dtype, const char *format,
                       Py_ssize_t rows, Py_ssize_t columns, Py_buffer *view) {
    if (PyObject_GetBuffer(object, view, PyBUF_RECORDS_RO) < 0) return false;
    if (view->ndim != 2 || !view->strides || !has_format(view, format) || view->shape[0] != rows ||
        view->shape[1] != columns)
        return REJECT("%s must be an array [%zd, %zd] of %s", name, rows, columns, dtype);
    return true;
}

static void copy_row(const Py_buffer *table, Py_ssize_t row, void *values, size_t value_size) {
    for (Py_ssize_t column = 0; column < table->shape[1]; column++)
        memcpy((char *)values + column * value_size,
               (char *)table->buf + row * table->strides[0] + column * table->strides[1],
               value_size);
}

/* Makes the window the job's source. The part of a window beyond its image is ignored. */
static bool read_source(const ResampleArgs *call, Py_ssize_t index, const long *window,
                        Py_buffer *view, Job *job) {
    if (!get_image(&call->sources, index, view)) return false;
    if (view->ndim != 3 || !has_format(view, "B") || !is_valid_side(view->shape[0]) ||
        !is_valid_side(view->shape[1]) || view->shape[2] != job->channels)
        return REJECT("sources[%zd] must be a non-empty uint8 array [h, w, %d], with one channel "
                      "per value of scale",
                      index, job->channels);
    Py_ssize_t width = view->shape[1], channels = view->shape[2];
    if (view->strides &&
        ((channels > 1 && view->strides[2] != 1) || (width > 1 && view->strides[1] != channels)))
        return REJECT("sources[%zd] must have contiguous pixels within each row", index);
    ptrdiff_t top = window[0], bottom = smaller(window[2], view->shape[0]);
    ptrdiff_t left = window[1], right = smaller(window[3], width);
    if (top < 0 || top >= bottom || left < 0 || left >= right)
        return REJECT("windows[%zd] must be a non-empty (top, left, bottom, right) that starts "
                      "within its source",
                      index);
    job->source_stride = view->strides ? view->strides[0] : width * channels;
    job->source = (const uint8_t *)view->buf + top * job->source_stride + left * channels;
    job->y.source_size = bottom - top;
    job->x.source_size = right - left;
    return true;
}

/* The job gets its source only when the file is decoded, which also checks the window's far edges. */
static bool read_jpeg(const ResampleArgs *call, Py_ssize_t index, const long *window, Item *item) {
    if (window[0] < 0 || window[0] >= window[2] || window[2] > MAX_SIDE || window[1] < 0 ||
        window[1] >= window[3] || window[3] > MAX_SIDE)
        return REJECT("windows[%zd] must be a non-empty (top, left, bottom, right)", index);
    item->job.y.source_size = window[2] - window[0];
    item->job.x.source_size = window[3] - window[1];
    const Bytes file = call->files.rows[index];
    const Bytes points = call->batch.store ? (Bytes){0} : call->entry_points.rows[index];
    item->jpeg = (JpegCrop){file.data, points.data, file.size, points.size,
                            {window[0], window[1], window[2], window[3]}};
    return true;
}

static bool read_output(const ResampleArgs *call, Py_ssize_t index, Py_buffer *view, Job *job) {
    if (!get_image(&call->outputs, index, view)) return false;
    if (view->readonly || !PyBuffer_IsContiguous(view, 'C'))
        return REJECT("outputs[%zd] must be writable and C-contiguous", index);
    job->type = has_format(view, "f") ? FLOAT32 : has_format(view, "e") ? FLOAT16 : UINT8;
    if (job->type == UINT8 && !has_format(view, "B"))
        return REJECT("outputs[%zd] must be uint8, float16 or float32", index);
    int height_axis = job->planar ? 1 : 0;
    if (view->ndim != 3 || view->shape[job->planar ? 0 : 2] != job->channels ||
        !is_valid_side(view->shape[height_axis]) || !is_valid_side(view->shape[height_axis + 1]))
        return REJECT("outputs[%zd] must be a non-empty array %s with c = %d, like its source",
                      index, job->planar ? "[c, H, W]" : "[H, W, c]", job->channels);
    job->output = view->buf;
    job->is_batch = !call->outputs.tuple;
    job->y.output_size = view->shape[height_axis];
    job->x.output_size = view->shape[height_axis + 1];
    return true;
}

/* The comparisons are written so that NaN fails them. */
static bool set_bounds(Extent *extent, double begin, double end, Padding padding) {
    if (padding != NO_PADDING) {
        extent->begin = begin;
        extent->end = end;
        return fabs(begin) <= INT32_MAX && is_plain_crop(*extent);
    }
    double size = (double)extent->source_size;
    extent->begin = fmin(fmax(begin, 0), size);
    extent->end = fmin(fmax(end, 0), size);
    return begin >= -MAX_OVERHANG && begin < end && end <= size + MAX_OVERHANG;
}

static bool read_box(const ResampleArgs *call, Py_ssize_t index, const long *window, Job *job) {
    double box[4];
    copy_row(&call->boxes, index, box, sizeof *box);
    if (set_bounds(&job->y, box[0] - window[0], box[2] - window[0], job->padding) &&
        set_bounds(&job->x, box[1] - window[1], box[3] - window[1], job->padding))
        return true;
    if (job->padding != NO_PADDING)
        return REJECT("boxes[%zd] must be whole pixels and have its output's size", index);
    return REJECT("boxes[%zd] must be a non-empty (top, left, bottom, right) within its window, "
                  "which is %zd high and %zd wide",
                  index, job->y.source_size, job->x.source_size);
}

static bool read_floats(PyObject *sequence, const char *name, int channels, float *values) {
    Py_ssize_t count = PySequence_Size(sequence);
    if (count < 0) return false;
    if (count != channels)
        return REJECT("%s must have %d values, one per channel, not %zd", name, channels, count);
    for (int channel = 0; channel < channels; channel++) {
        PyObject *number = PySequence_GetItem(sequence, channel);
        if (!number) return false;
        double value = PyFloat_AsDouble(number);
        Py_DECREF(number);
        if (PyErr_Occurred()) return false;
        if (!(fabs(value) <= FLT_MAX)) return REJECT("%s must be finite in float32", name);
        values[channel] = (float)value;
    }
    return true;
}

static bool read_normalization(PyObject *scale, PyObject *shift, Job *job) {
    Py_ssize_t channels = PySequence_Size(scale);
    if (channels < 0) return false;
    if (channels != 1 && channels != 3) return REJECT("scale must have 1 or 3 values");
    job->channels = (int)channels;
    return read_floats(scale, "scale", job->channels, job->scale) &&
           read_floats(shift, "shift", job->channels, job->shift);
}

static bool read_item(const ResampleArgs *call, Py_ssize_t index, Views *views, Item *item) {
    long window[4];
    uint8_t flips[2] = {0};
    copy_row(&call->windows, index, window, sizeof *window);
    if (call->flips.obj) copy_row(&call->flips, index, flips, sizeof *flips);
    item->job = call->shared;
    item->job.y.flip = flips[0];
    item->job.x.flip = flips[1];
    return (call->batch.has_files ? read_jpeg(call, index, window, item)
                                  : read_source(call, index, window, &views->source, &item->job)) &&
           read_output(call, index, &views->output, &item->job) &&
           read_box(call, index, window, &item->job);
}

static PyObject *skipped_rows(const bool *is_skipped, Py_ssize_t count) {
    PyObject *rows = PyList_New(0);
    for (Py_ssize_t i = 0; rows && i < count; i++) {
        if (!is_skipped[i]) continue;
        PyObject *row = PyLong_FromSsize_t(i);
        if (!row || PyList_Append(rows, row)) Py_CLEAR(rows);
        Py_XDECREF(row);
    }
    return rows;
}

/* Validates every image before it writes any output. */
static PyObject *resample_all(ResampleArgs *call) {
    Batch *batch = &call->batch;
    const Py_ssize_t count = batch->count = call->outputs.count;
    /* Files and stacked arrays are held as a whole, so their rows have nothing to release. */
    const bool keeps_views = call->sources.tuple || call->outputs.tuple;
    Views *views = PyMem_Calloc(keeps_views ? count : 1, sizeof(Views));
    batch->items = PyMem_Malloc(count * sizeof(Item));
    batch->is_skipped = PyMem_Calloc(count, sizeof(bool));
    bool ok = (views && batch->items && batch->is_skipped) || PyErr_NoMemory();
    for (Py_ssize_t i = 0; ok && i < count; i++)
        ok = read_item(call, i, &views[keeps_views ? i : 0], &batch->items[i]);
    if (ok) {
        PyThreadState *thread = PyEval_SaveThread();
        ok = run_batch(batch);
        PyEval_RestoreThread(thread);
        if (!ok) PyErr_NoMemory();
    }
    for (Py_ssize_t i = 0; views && keeps_views && i < count; i++) {
        PyBuffer_Release(&views[i].source);
        PyBuffer_Release(&views[i].output);
    }
    PyObject *skipped = ok ? skipped_rows(batch->is_skipped, count) : NULL;
    PyMem_Free(views);
    PyMem_Free(batch->items);
    PyMem_Free(batch->is_skipped);
    if (!skipped) return NULL;
    return Py_BuildValue("N(dd)", skipped, 1e-9 * batch->decode_ns, 1e-9 * batch->transform_ns);
}

static const char QUEUE_NAME[] = "feedline.queue";

/* A converter for "O&", from None or a pair of a queue and a number of threads. */
static int read_threads(PyObject *object, void *address) {
    Batch *batch = address;
    PyObject *queue;
    if (object == Py_None) return true;
    if (!PyTuple_Check(object)) return REJECT("threads must be a tuple of a queue and a count");
    return PyArg_ParseTuple(object, "Oi", &queue, &batch->threads) &&
           (batch->queue = PyCapsule_GetPointer(queue, QUEUE_NAME)) &&
           (batch->threads > 0 || REJECT("the count of threads must be at least 1"));
}

static bool read_sources(PyObject *sources, PyObject *points, PyObject *handle, Store *store,
                         ResampleArgs *call) {
    call->batch.has_files = points != Py_None || handle != Py_None;
    if (!call->batch.has_files) return read_images(sources, "sources", &call->sources);
    if (!open_blobs(sources, &call->files)) return false;
    if (points != Py_None)
        return open_blobs(points, &call->entry_points) &&
               (call->files.count == call->entry_points.count ||
                REJECT("with entry_points, sources must be a list that has a file for each"));
    call->batch.store = store;
    return PyArg_Parse(handle, "(iiKKK)", &store->fd, &store->append_fd, &store->seed,
                       &store->buckets, &store->max_bytes);
}

static PyObject *call_resample(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    static char *names[] = {"sources", "windows",      "boxes", "flips",    "outputs",
                            "filter",  "scale",        "shift", "planar",   "padding",
                            "fill",    "entry_points", "exif",  "threads",  "store",
                            "portable", NULL};
    PyObject *sources, *windows, *boxes, *flips, *outputs, *scale, *shift, *points = Py_None;
    const char *filter, *padding = NULL;
    PyObject *handle = Py_None;
    int planar, exif = false, portable = false;
    Store store = {0};
    ResampleArgs call = {0};
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOOOOsOOp|zO&OpO&Op:resample", names, &sources,
                                     &windows, &boxes, &flips, &outputs, &filter, &scale, &shift,
                                     &planar, &padding, read_fill, call.shared.fill, &points,
                                     &exif, read_threads, &call.batch, &handle, &portable))
        return NULL;
    call.shared.planar = planar;
    call.batch.exif = exif;
    call.batch.backend = portable ? &portable_backend : fastest_backend;
    bool ok = read_sources(sources, points, handle, &store, &call) &&
              read_images(outputs, "outputs", &call.outputs);
    Py_ssize_t count = call.batch.has_files ? call.files.count : call.sources.count;
    ok = ok &&
         (call.outputs.count == count || REJECT("outputs must have one array per source")) &&
         read_table(windows, "windows", "int64", "l", count, 4, &call.windows) &&
         read_table(boxes, "boxes", "float64", "d", count, 4, &call.boxes) &&
         (flips == Py_None || read_table(flips, "flips", "bool", "?", count, 2, &call.flips)) &&
         read_filter(filter, &call.shared.filter) && read_padding(padding, &call.shared.padding) &&
         read_normalization(scale, shift, &call.shared);
    PyObject *result = ok ? resample_all(&call) : NULL;
    PyBuffer_Release(&call.flips);
    PyBuffer_Release(&call.boxes);
    PyBuffer_Release(&call.windows);
    release_images(&call.outputs);
    release_images(&call.sources);
    close_blobs(&call.files);
    close_blobs(&call.entry_points);
    return result;
}

static PyObject *call_load_libjpeg(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *path;
    return PyArg_ParseTuple(args, "y", &path) ? PyBool_FromLong(load_libjpeg(path)) : NULL;
}

static void release_queue(PyObject *capsule) {
    free_queue(PyCapsule_GetPointer(capsule, QUEUE_NAME));
}

static PyObject *call_new_queue(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    Queue *queue = new_queue();
    PyObject *capsule = queue ? PyCapsule_New(queue, QUEUE_NAME, release_queue) : PyErr_NoMemory();
    if (queue && !capsule) free_queue(queue);
    return capsule;
}

static PyObject *call_announce_task(PyObject *Py_UNUSED(module), PyObject *capsule) {
    Queue *queue = PyCapsule_GetPointer(capsule, QUEUE_NAME);
    if (!queue) return NULL;
    return announce_task(queue) ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *call_work_until_task(PyObject *Py_UNUSED(module), PyObject *capsule) {
    Queue *queue = PyCapsule_GetPointer(capsule, QUEUE_NAME);
    if (!queue) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    work_until_task(queue);
    PyEval_RestoreThread(thread);
    return Py_NewRef(Py_None);
}

/* The arguments of a function that takes one source image and one output. */
typedef struct {
    Py_buffer source, output, weights;
    ImagePair pair;
} PairArgs;

static bool get_buffer(PyObject *array, Py_buffer *view, int flags) {
    return PyObject_GetBuffer(array, view, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) == 0;
}

static bool is_array_of(const Py_buffer *view, int ndim, const char *format) {
    return view->ndim == ndim && view->len > 0 && view->format && strcmp(view->format, format) == 0;
}

static bool read_pair(PyObject *source, PyObject *output, PairArgs *call) {
    Py_buffer *from = &call->source, *to = &call->output;
    if (!get_buffer(source, from, 0) || !get_buffer(output, to, PyBUF_WRITABLE)) return false;
    if (!is_array_of(from, 3, "B") || (from->shape[2] != 1 && from->shape[2] != 3))
        return REJECT("source must be a non-empty uint8 array [h, w, 1 or 3]");
    if (!is_array_of(to, 3, "B") || memcmp(from->shape, to->shape, 3 * sizeof *to->shape) != 0)
        return REJECT("output must be a uint8 array of the source's shape");
    uintptr_t a = (uintptr_t)from->buf, b = (uintptr_t)to->buf;
    if ((a < b ? b - a : a - b) < (uintptr_t)from->len)
        return REJECT("output must not overlap the source");
    int channels = (int)from->shape[2];
    call->pair = (ImagePair){from->buf, to->buf, from->shape[0], from->shape[1], channels};
    return true;
}

static bool read_weights(PyObject *weights, PairArgs *call, float *values) {
    Py_buffer *view = &call->weights;
    if (!get_buffer(weights, view, 0)) return false;
    if (!is_array_of(view, 1, "f") || view->shape[0] > MAX_WEIGHTS)
        return REJECT("weights must be a float32 array of 1 to 128 values");
    memcpy(values, view->buf, view->len);
    for (Py_ssize_t i = 0; i < view->shape[0]; i++)
        if (!(values[i] >= 0 && values[i] <= 1)) return REJECT("weights must be from 0 to 1");
    return true;
}

static PyObject *release_args(PairArgs *call, bool ok) {
    PyBuffer_Release(&call->weights);
    PyBuffer_Release(&call->output);
    PyBuffer_Release(&call->source);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *call_blend(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *source, *output;
    int base;
    float factor;
    if (!PyArg_ParseTuple(args, "OOif:blend", &source, &output, &base, &factor)) return NULL;
    PairArgs call = {0};
    bool ok = read_pair(source, output, &call) &&
              ((base >= BLACK && base <= MEAN_GREY) || REJECT("base must be 0, 1 or 2")) &&
              ((factor >= 0 && factor <= 255) || REJECT("factor must be from 0 to 255"));
    if (ok) {
        PyThreadState *thread = PyEval_SaveThread();
        blend_image(call.pair, base, factor);
        PyEval_RestoreThread(thread);
    }
    return release_args(&call, ok);
}

static PyObject *call_spread_levels(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *source, *output;
    int equalizes;
    if (!PyArg_ParseTuple(args, "OOp:spread_levels", &source, &output, &equalizes)) return NULL;
    PairArgs call = {0};
    bool ok = read_pair(source, output, &call);
    if (ok) {
        PyThreadState *thread = PyEval_SaveThread();
        spread_levels(call.pair, equalizes);
        PyEval_RestoreThread(thread);
    }
    return release_args(&call, ok);
}

static PyObject *call_sharpen(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *source, *output;
    float factor;
    if (!PyArg_ParseTuple(args, "OOf:sharpen", &source, &output, &factor)) return NULL;
    PairArgs call = {0};
    bool ok = read_pair(source, output, &call) &&
              ((factor >= 0 && factor <= 255) || REJECT("factor must be from 0 to 255"));
    if (ok) {
        PyThreadState *thread = PyEval_SaveThread();
        sharpen_image(call.pair, factor);
        PyEval_RestoreThread(thread);
    }
    return release_args(&call, ok);
}

static PyObject *call_turn_hue(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *source, *output;
    float turn;
    if (!PyArg_ParseTuple(args, "OOf:turn_hue", &source, &output, &turn)) return NULL;
    PairArgs call = {0};
    bool ok = read_pair(source, output, &call) &&
              (call.pair.channels == 3 || REJECT("source must have three channels")) &&
              ((turn >= -0.5f && turn <= 0.5f) || REJECT("turn must be from -0.5 to 0.5"));
    if (ok) {
        PyThreadState *thread = PyEval_SaveThread();
        rotate_hue(call.pair, turn);
        PyEval_RestoreThread(thread);
    }
    return release_args(&call, ok);
}

static PyObject *call_blur(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *source, *output, *weights;
    if (!PyArg_ParseTuple(args, "OOO:blur", &source, &output, &weights)) return NULL;
    PairArgs call = {0};
    float values[MAX_WEIGHTS];
    bool ok = read_pair(source, output, &call) && read_weights(weights, &call, values);
    if (ok) {
        PyThreadState *thread = PyEval_SaveThread();
        ok = blur_image(call.pair, values, call.weights.shape[0] - 1);
        PyEval_RestoreThread(thread);
        if (!ok) PyErr_NoMemory();
    }
    return release_args(&call, ok);
}

static PyObject *call_warp(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *source, *output;
    double m[6];
    int is_bicubic;
    uint8_t fill[MAX_CHANNELS];
    if (!PyArg_ParseTuple(args, "OO(dddddd)pO&:warp", &source, &output, m, m + 1, m + 2, m + 3,
                          m + 4, m + 5, &is_bicubic, read_fill, fill))
        return NULL;
    PairArgs call = {0};
    bool ok = read_pair(source, output, &call) &&
              ((is_valid_side(call.pair.height) && is_valid_side(call.pair.width)) ||
               REJECT("source must have sides of at most %d", MAX_SIDE));
    if (ok) {
        PyThreadState *thread = PyEval_SaveThread();
        warp_image(call.pair, m, is_bicubic, fill);
        PyEval_RestoreThread(thread);
    }
    return release_args(&call, ok);
}

static PyMethodDef methods[] = {
    {"resample", (PyCFunction)(void (*)(void))call_resample, METH_VARARGS | METH_KEYWORDS,
     "Resize or pad, flip, normalize and transpose each source's box into its output."},
    {"load_libjpeg", call_load_libjpeg, METH_VARARGS, "Find libjpeg, to decode JPEG sources."},
    {"new_queue", call_new_queue, METH_NOARGS, "Create a queue of work for a pool of threads."},
    {"announce_task", call_announce_task, METH_O, "Queue a turn for a task in Python."},
    {"work_until_task", call_work_until_task, METH_O, "Do the queue's work until such a turn."},
    {"blend", call_blend, METH_VARARGS,
     "Blend an image with black, its greyscale or its mean grey level."},
    {"spread_levels", call_spread_levels, METH_VARARGS, "Stretch or equalize each channel."},
    {"sharpen", call_sharpen, METH_VARARGS, "Blend an image with a smoothed copy."},
    {"turn_hue", call_turn_hue, METH_VARARGS, "Rotate the hue of an RGB image."},
    {"blur", call_blur, METH_VARARGS, "Filter an image's columns and rows with the same weights."},
    {"warp", call_warp, METH_VARARGS, "Move an image's pixels by an affine map."},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "feedline_loader.engines.cpu._kernel",
    .m_doc = "The tuned CPU engine's image kernel.",
    .m_size = -1,
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__kernel(void) {
    if (!scratch_init()) return PyErr_NoMemory();
    const Backend *avx2 = avx2_backend();
    fastest_backend = avx2 ? avx2 : &portable_backend;
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddStringConstant(module, "simd", fastest_backend->name) < 0)
        Py_CLEAR(module);
    return module;
}
