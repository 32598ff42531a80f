/* Turns the Python arguments of resample() into jobs that cannot reach out of bounds. */
#ifndef FEEDLINE_ARGUMENTS_H
#define FEEDLINE_ARGUMENTS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"

typedef struct {
    PyObject *sources, *boxes, *flips, *outputs, *scale, *shift;
    const char *filter;
    int planar;
} Arguments;

typedef struct {
    Job job;
    Py_buffer source, output; /* held so that the memory stays while the GIL is released */
} Item;

typedef struct {
    Item *items;
    Py_ssize_t count;
} Batch;

#pragma GCC visibility push(hidden)

/* False with an exception set. The batch must be released either way. */
bool read_batch(const Arguments *arguments, Batch *batch);
void release_batch(Batch *batch);

#pragma GCC visibility pop

#endif
