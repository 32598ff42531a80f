#include "arguments.h"

#include <float.h>
#include <math.h>
#include <string.h>

#define REFUSE(...) (PyErr_Format(PyExc_ValueError, __VA_ARGS__), false)

/* How far, in pixels, rounding may have pushed a box out of its source. */
static const double MAX_OVERHANG = 0.5;

static bool has_format(const Py_buffer *view, const char *code) {
    const char *format = view->format ? view->format : "B";
    if (*format == '@' || *format == '=' || *format == (PY_LITTLE_ENDIAN ? '<' : '>')) format++;
    return strcmp(format, code) == 0;
}

static bool is_side(Py_ssize_t size) { return size >= 1 && size <= MAX_SIDE; }

static bool read_filter(const char *name, Filter *filter) {
    static const char *const names[] = {[NEAREST] = "nearest",
                                        [BILINEAR] = "bilinear",
                                        [BICUBIC] = "bicubic",
                                        [BILINEAR_OPENCV] = "bilinear_opencv"};
    for (*filter = 0; *filter < sizeof names / sizeof *names; ++*filter)
        if (strcmp(name, names[*filter]) == 0) return true;
    return REFUSE("filter must be nearest, bilinear, bicubic or bilinear_opencv, not '%s'", name);
}

static bool read_source(PyObject *object, Py_ssize_t index, Item *item) {
    Py_buffer *view = &item->source;
    if (PyObject_GetBuffer(object, view, PyBUF_RECORDS_RO) < 0) return false;
    if (view->ndim != 3 || !has_format(view, "B") || !is_side(view->shape[0]) ||
        !is_side(view->shape[1]) || (view->shape[2] != 1 && view->shape[2] != 3))
        return REFUSE("sources[%zd] must be a non-empty uint8 array [h, w, 1 or 3]", index);
    Py_ssize_t width = view->shape[1], channels = view->shape[2];
    if (view->strides &&
        ((channels > 1 && view->strides[2] != 1) || (width > 1 && view->strides[1] != channels)))
        return REFUSE("sources[%zd] must have contiguous pixels within each row", index);
    item->job.source = view->buf;
    item->job.source_stride = view->strides ? view->strides[0] : width * channels;
    item->job.y.source_size = view->shape[0];
    item->job.x.source_size = width;
    item->job.channels = (int)channels;
    return true;
}

static bool read_output(PyObject *object, Py_ssize_t index, Item *item) {
    Py_buffer *view = &item->output;
    Job *job = &item->job;
    if (PyObject_GetBuffer(object, view, PyBUF_RECORDS_RO) < 0) return false;
    if (view->readonly || !PyBuffer_IsContiguous(view, 'C'))
        return REFUSE("outputs[%zd] must be writable and C-contiguous", index);
    job->type = has_format(view, "f") ? FLOAT32 : has_format(view, "e") ? FLOAT16 : UINT8;
    if (job->type == UINT8 && !has_format(view, "B"))
        return REFUSE("outputs[%zd] must be uint8, float16 or float32", index);
    int height_axis = job->planar ? 1 : 0;
    if (view->ndim != 3 || view->shape[job->planar ? 0 : 2] != job->channels ||
        !is_side(view->shape[height_axis]) || !is_side(view->shape[height_axis + 1]))
        return REFUSE("outputs[%zd] must be a non-empty array %s with c = %d, as its source has",
                      index, job->planar ? "[c, H, W]" : "[H, W, c]", job->channels);
    job->output = view->buf;
    job->y.output_size = view->shape[height_axis];
    job->x.output_size = view->shape[height_axis + 1];
    return true;
}

static bool set_bounds(Extent *extent, double begin, double end) {
    double size = (double)extent->source_size;
    extent->begin = fmin(fmax(begin, 0), size);
    extent->end = fmin(fmax(end, 0), size);
    return begin >= -MAX_OVERHANG && begin < end && end <= size + MAX_OVERHANG; /* not for NaN */
}

static bool read_box(const Py_buffer *boxes, Py_ssize_t index, Job *job) {
    double box[4];
    for (Py_ssize_t side = 0; side < 4; side++) {
        Py_ssize_t at = boxes->strides ? index * boxes->strides[0] + side * boxes->strides[1]
                                       : (index * 4 + side) * boxes->itemsize;
        memcpy(&box[side], (const char *)boxes->buf + at, sizeof(double));
    }
    if (set_bounds(&job->y, box[0], box[2]) && set_bounds(&job->x, box[1], box[3])) return true;
    return REFUSE("boxes[%zd] must be a non-empty (top, left, bottom, right) within its source, "
                  "which is %zd high and %zd wide",
                  index, job->y.source_size, job->x.source_size);
}

static bool read_flip(const Py_buffer *flips, Py_ssize_t index, Job *job) {
    uint8_t flip = ((const uint8_t *)flips->buf)[index * (flips->strides ? flips->strides[0] : 1)];
    job->x.flip = flip & 1;
    job->y.flip = flip & 2;
    return flip <= 3 || REFUSE("flips[%zd] must be 0 to 3, not %d", index, flip);
}

static bool read_floats(PyObject *sequence, const char *name, int channels, float *values) {
    Py_ssize_t count = PySequence_Size(sequence);
    if (count < 0) return false;
    if (count != channels)
        return REFUSE("%s must have %d values, one a channel, not %zd", name, channels, count);
    for (int channel = 0; channel < channels; channel++) {
        PyObject *number = PySequence_GetItem(sequence, channel);
        if (!number) return false;
        double value = PyFloat_AsDouble(number);
        Py_DECREF(number);
        if (PyErr_Occurred()) return false;
        if (!(fabs(value) <= FLT_MAX)) return REFUSE("%s must be finite in float32", name);
        values[channel] = (float)value;
    }
    return true;
}

static bool read_items(const Arguments *arguments, PyObject *sources, PyObject *outputs,
                       const Py_buffer *boxes, const Py_buffer *flips, Batch *batch) {
    Py_ssize_t count = PyTuple_GET_SIZE(sources);
    Filter filter;
    if (!read_filter(arguments->filter, &filter)) return false;
    if (PyTuple_GET_SIZE(outputs) != count)
        return REFUSE("outputs must have %zd arrays, one a source, not %zd", count,
                      PyTuple_GET_SIZE(outputs));
    if (boxes->ndim != 2 || !has_format(boxes, "d") || boxes->shape[0] != count ||
        boxes->shape[1] != 4)
        return REFUSE("boxes must be a float64 array [%zd, 4]", count);
    if (flips->ndim != 1 || !has_format(flips, "B") || flips->shape[0] != count)
        return REFUSE("flips must be a uint8 array [%zd]", count);

    batch->items = PyMem_Calloc(count, sizeof(Item));
    if (!batch->items) {
        PyErr_NoMemory();
        return false;
    }
    batch->count = count;
    for (Py_ssize_t i = 0; i < count; i++) {
        Item *item = &batch->items[i];
        Job *job = &item->job;
        job->filter = filter;
        job->planar = arguments->planar;
        if (!read_source(PyTuple_GET_ITEM(sources, i), i, item) ||
            !read_output(PyTuple_GET_ITEM(outputs, i), i, item) || !read_box(boxes, i, job) ||
            !read_flip(flips, i, job))
            return false;
        if (job->type != UINT8 &&
            !(read_floats(arguments->scale, "scale", job->channels, job->scale) &&
              read_floats(arguments->shift, "shift", job->channels, job->shift)))
            return false;
    }
    return true;
}

bool read_batch(const Arguments *arguments, Batch *batch) {
    *batch = (Batch){0};
    Py_buffer boxes = {0}, flips = {0};
    PyObject *sources = PySequence_Tuple(arguments->sources);
    PyObject *outputs = sources ? PySequence_Tuple(arguments->outputs) : NULL;
    bool ok = outputs && PyObject_GetBuffer(arguments->boxes, &boxes, PyBUF_RECORDS_RO) == 0 &&
              PyObject_GetBuffer(arguments->flips, &flips, PyBUF_RECORDS_RO) == 0 &&
              read_items(arguments, sources, outputs, &boxes, &flips, batch);
    PyBuffer_Release(&flips);
    PyBuffer_Release(&boxes);
    Py_XDECREF(outputs);
    Py_XDECREF(sources);
    return ok;
}

void release_batch(Batch *batch) {
    for (Py_ssize_t i = 0; i < batch->count; i++) {
        PyBuffer_Release(&batch->items[i].source);
        PyBuffer_Release(&batch->items[i].output);
    }
    PyMem_Free(batch->items);
}
