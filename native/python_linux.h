#ifndef MITHRIL_PYTHON_LINUX_H
#define MITHRIL_PYTHON_LINUX_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

PyObject *py_memory_file(PyObject *module, PyObject *args);
PyObject *py_open_process(PyObject *module, PyObject *args);

#endif
