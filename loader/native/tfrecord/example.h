#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>

bool prepare_arrays(void);
PyObject *plain_values(PyObject *module, PyObject *args);
