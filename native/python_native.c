/* mithril_ckpt._native. The functions are described in _native.pyi. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdlib.h>
#include <string.h>

#include "gather.h"
#include "kernel.h"
#include "python_describe.h"
#include "python_linux.h"
#include "python_mapping.h"
#include "python_tables.h"
#include "scatter.h"

/* Below this, getting the GIL back can cost more than the work. */
#define KEEP_GIL_BYTES 16384

/* A running gather, and everything that it reads or writes. */
typedef struct {
    PyObject_HEAD
    struct gather gather;
    bool submitted;
    Py_buffer image, crcs, limits, flags;
    PyObject *keep, *after, *gates;
    struct gather_run *runs;
    struct layout *layouts;
    struct gate **gate_list;
} Gather;

static PyTypeObject *gather_type;

static void gather_release(Gather *self) {
    PyBuffer_Release(&self->image);
    PyBuffer_Release(&self->crcs);
    PyBuffer_Release(&self->limits);
    PyBuffer_Release(&self->flags);
    Py_CLEAR(self->keep);
    Py_CLEAR(self->after);
    Py_CLEAR(self->gates);
}

static PyObject *gather_wait(PyObject *object, PyObject *args) {
    Gather *self = (Gather *)object;
    int threads = 0;
    if (!PyArg_ParseTuple(args, "|i", &threads)) return NULL;
    if (pool_inherited(&self->gather.job))
        return PyErr_Format(PyExc_RuntimeError, "this copy belongs to the process that was forked");
    Py_BEGIN_ALLOW_THREADS
    if (threads > 0)
        pool_help(&self->gather.job, threads - 1);
    else
        pool_wait(&self->gather.job);
    Py_END_ALLOW_THREADS
    gather_release(self);
    Py_RETURN_NONE;
}

static PyObject *gather_done(PyObject *object, PyObject *unused) {
    return PyBool_FromLong(pool_finished(&((Gather *)object)->gather.job));
}

static void gather_dealloc(PyObject *object) {
    Gather *self = (Gather *)object;
    if (self->submitted && self->image.obj && !pool_inherited(&self->gather.job)) {
        Py_BEGIN_ALLOW_THREADS
        pool_help(&self->gather.job, 0);
        Py_END_ALLOW_THREADS
    }
    gather_release(self);
    free(self->runs);
    free(self->layouts);
    free(self->gate_list);
    PyObject_Free(object);
    Py_DECREF(gather_type);
}

static bool read_runs(Gather *self, const Py_buffer *runs, const Py_buffer *layouts) {
    if (!is_table(runs, sizeof(struct run_row), "runs") ||
        !is_table(layouts, sizeof(struct layout), "layouts"))
        return false;
    const struct run_row *rows = runs->buf;
    const size_t count = (size_t)runs->len / sizeof *rows;
    self->runs = malloc((count + 1) * sizeof *self->runs);
    self->layouts = malloc((size_t)layouts->len + 1);
    if (!self->runs || !self->layouts) return PyErr_NoMemory();
    for (size_t i = 0; i < count; i++)
        self->runs[i] =
            (struct gather_run){(const uint8_t *)rows[i].address, rows[i].position, rows[i].nbytes, NULL};
    for (size_t i = 0; i < (size_t)layouts->len / sizeof(struct layout); i++) {
        self->layouts[i] = ((const struct layout *)layouts->buf)[i];
        if ((uint64_t)self->layouts[i].run >= count) return refuse("a layout names no run");
        self->runs[self->layouts[i].run].layout = &self->layouts[i];
    }
    self->gather.runs = self->runs;
    self->gather.run_count = count;
    return true;
}

static bool read_limits(Gather *self, PyObject *limits, PyObject *flags, PyObject *crcs) {
    if (limits == Py_None && flags == Py_None) return true;
    if (limits == Py_None || flags == Py_None || crcs == Py_None)
        return refuse("a scan needs limits, flags and checksums");
    if (PyObject_GetBuffer(limits, &self->limits, PyBUF_SIMPLE) < 0 ||
        PyObject_GetBuffer(flags, &self->flags, PyBUF_WRITABLE) < 0 ||
        !is_table(&self->limits, sizeof(struct limit), "limits"))
        return false;
    self->gather.limits = self->limits.buf;
    self->gather.flags = self->flags.buf;
    const size_t count = self->gather.run_count;
    return ((size_t)self->limits.len == count * sizeof(struct limit) && (size_t)self->flags.len == count) ||
           refuse("there must be a limit and a flag per run");
}

static bool read_order(Gather *self, PyObject *after, PyObject *gates) {
    if (after != Py_None) {
        if (Py_TYPE(after) != gather_type || pool_inherited(&((Gather *)after)->gather.job))
            return refuse("`after` must be a gather of this process");
        self->after = Py_NewRef(after);
        self->gather.after = &((Gather *)after)->gather.job;
    }
    if (!gates) return true;
    self->gates = Py_NewRef(gates);
    self->gather.gate_count = (size_t)PyTuple_Size(gates);
    self->gather.gates = self->gate_list = calloc(self->gather.gate_count + 1, sizeof *self->gate_list);
    if (!self->gate_list) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < PyTuple_Size(gates); i++)
        if (!(self->gate_list[i] = PyCapsule_GetPointer(PyTuple_GetItem(gates, i), GATE_CAPSULE)))
            return false;
    return true;
}

static bool read_image(Gather *self, PyObject *image, PyObject *crcs) {
    struct gather *gather = &self->gather;
    if (PyObject_GetBuffer(image, &self->image, PyBUF_WRITABLE) < 0) return false;
    gather->image = self->image.buf;
    gather->image_bytes = self->image.len;
    const char *problem = gather_prepare(gather);
    if (problem) return refuse(problem);
    if (crcs == Py_None) return true;
    if (PyObject_GetBuffer(crcs, &self->crcs, PyBUF_WRITABLE) < 0 || !is_table(&self->crcs, 4, "crcs"))
        return false;
    gather->crcs = self->crcs.buf;
    return self->crcs.len / 4 >= gather->stop / gather->block_bytes || refuse("there are too few checksums");
}

static PyObject *py_gather(PyObject *module, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"image", "start", "stop",  "block_bytes", "crcs",  "runs", "layouts", "workers",
                            "keep",  "after", "gates", "limits",      "flags", NULL};
    PyObject *image, *crcs, *keep = Py_None, *after = Py_None, *gates = NULL;
    PyObject *limits = Py_None, *flags = Py_None;
    long long start, stop, block_bytes;
    Py_buffer runs, layouts;
    int workers;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OLLLOy*y*i|OOO!OO", names, &image, &start, &stop,
                                     &block_bytes, &crcs, &runs, &layouts, &workers, &keep, &after,
                                     &PyTuple_Type, &gates, &limits, &flags))
        return NULL;
    Gather *self = (Gather *)PyType_GenericAlloc(gather_type, 0);
    if (self) {
        self->keep = Py_NewRef(keep);
        self->gather.start = start;
        self->gather.stop = stop;
        self->gather.block_bytes = block_bytes;
        self->submitted = read_runs(self, &runs, &layouts) && read_limits(self, limits, flags, crcs) &&
                          read_order(self, after, gates) && read_image(self, image, crcs);
        if (self->submitted)
            pool_submit(&self->gather.job, workers);
        else
            Py_CLEAR(self);
    }
    PyBuffer_Release(&runs);
    PyBuffer_Release(&layouts);
    return (PyObject *)self;
}

/* The indexes of the set flags, counting from `first`. */
static PyObject *list_flagged(const uint8_t *flags, int64_t count, int64_t first) {
    PyObject *list = PyList_New(0);
    for (int64_t i = 0; list && i < count; i++) {
        if (!flags[i]) continue;
        PyObject *index = PyLong_FromLongLong(first + i);
        if (!index || PyList_Append(list, index) < 0) Py_CLEAR(list);
        Py_XDECREF(index);
    }
    return list;
}

static bool resolve_runs(struct scatter *scatter, const Py_buffer *runs, const Py_buffer *targets) {
    if (!is_table(runs, sizeof(struct target_run_row), "runs") ||
        !is_table(targets, sizeof(struct target_row), "targets"))
        return false;
    scatter->run_count = (size_t)runs->len / sizeof(struct target_run_row);
    scatter->runs = malloc((scatter->run_count + 1) * sizeof *scatter->runs);
    if (!scatter->runs) return PyErr_NoMemory();
    for (size_t i = 0; i < scatter->run_count; i++) {
        const struct target_run_row row = ((const struct target_run_row *)runs->buf)[i];
        if ((uint64_t)row.target >= (size_t)targets->len / sizeof(struct target_row))
            return refuse("a run names no target");
        const struct target_row target = ((const struct target_row *)targets->buf)[row.target];
        if (row.offset < 0 || row.offset > target.nbytes || row.nbytes > target.nbytes - row.offset)
            return refuse("a run lies outside its target");
        uint8_t *address = target.address ? (uint8_t *)target.address + row.offset : NULL;
        scatter->runs[i] = (struct scatter_run){address, row.position, row.nbytes, 0};
    }
    return true;
}

static PyObject *run_scatter(struct scatter *scatter, const Py_buffer *window, const Py_buffer *crcs,
                             int threads) {
    scatter->window = window->buf;
    const char *problem = __builtin_add_overflow(scatter->start, window->len, &scatter->stop)
                              ? "the window lies outside the image"
                              : scatter_prepare(scatter);
    if (!problem && crcs->len / 4 < scatter->stop / scatter->block_bytes)
        problem = "there are too few checksums";
    if (problem) return PyErr_Format(PyExc_ValueError, "%s", problem);
    const int64_t first = scatter->start / scatter->block_bytes, blocks = window->len / scatter->block_bytes;
    scatter->crcs = (const uint32_t *)crcs->buf + first;
    if (!(scatter->bad = calloc((size_t)blocks + 1, 1))) return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    pool_submit(&scatter->job, 0);
    pool_help(&scatter->job, threads - 1);
    Py_END_ALLOW_THREADS
    return list_flagged(scatter->bad, blocks, first);
}

static PyObject *py_scatter(PyObject *module, PyObject *args) {
    Py_buffer window, crcs, runs, targets;
    long long start, block_bytes;
    int threads;
    if (!PyArg_ParseTuple(args, "y*LLy*y*y*i", &window, &start, &block_bytes, &crcs, &runs, &targets,
                          &threads))
        return NULL;
    struct scatter scatter = {.start = start, .block_bytes = block_bytes};
    PyObject *bad = NULL;
    if (is_table(&crcs, 4, "crcs") && resolve_runs(&scatter, &runs, &targets))
        bad = run_scatter(&scatter, &window, &crcs, threads);
    free(scatter.runs);
    free(scatter.bad);
    PyBuffer_Release(&window);
    PyBuffer_Release(&crcs);
    PyBuffer_Release(&runs);
    PyBuffer_Release(&targets);
    return bad;
}

static PyObject *py_verify(PyObject *module, PyObject *args) {
    Py_buffer window, crcs;
    Py_ssize_t block_bytes;
    if (!PyArg_ParseTuple(args, "y*ny*", &window, &block_bytes, &crcs)) return NULL;
    const Py_ssize_t blocks = crcs.len / 4;
    PyObject *list = NULL;
    uint8_t *bad = NULL;
    if (block_bytes < 1 || window.len % block_bytes || crcs.len % 4 || window.len / block_bytes != blocks) {
        PyErr_Format(PyExc_ValueError, "%zd bytes in blocks of %zd do not match %zd bytes of checksums",
                     window.len, block_bytes, crcs.len);
    } else if (!(bad = malloc((size_t)blocks + 1))) {
        PyErr_NoMemory();
    } else {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < blocks; i++) {
            const uint8_t *block = (const uint8_t *)window.buf + i * block_bytes,
                          *p = (uint8_t *)crcs.buf + 4 * i;
            uint32_t expected = p[0] | (uint32_t)p[1] << 8 | (uint32_t)p[2] << 16 | (uint32_t)p[3] << 24;
            bad[i] = ~kernel_current()->crc(CRC_INITIAL, block, (size_t)block_bytes) != expected;
        }
        Py_END_ALLOW_THREADS
        list = list_flagged(bad, blocks, 0);
    }
    free(bad);
    PyBuffer_Release(&window);
    PyBuffer_Release(&crcs);
    return list;
}

static PyObject *py_crc32c(PyObject *module, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"data", "value", NULL};
    Py_buffer data;
    unsigned value = 0;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "y*|I", names, &data, &value)) return NULL;
    PyThreadState *released = data.len > KEEP_GIL_BYTES ? PyEval_SaveThread() : NULL;
    value = ~kernel_current()->crc(~value, data.buf, (size_t)data.len);
    if (released) PyEval_RestoreThread(released);
    PyBuffer_Release(&data);
    return PyLong_FromUnsignedLong(value);
}

static PyObject *py_reaches(PyObject *module, PyObject *args) {
    Py_buffer data;
    long long item_bytes, least;
    if (!PyArg_ParseTuple(args, "y*LL", &data, &item_bytes, &least)) return NULL;
    const struct limit limit = {item_bytes, least};
    const bool valid = (limit_is_valid(limit) && (!item_bytes || data.len % item_bytes == 0)) ||
                       refuse("the limit is malformed, or the data is not whole floats");
    PyThreadState *released = data.len > KEEP_GIL_BYTES ? PyEval_SaveThread() : NULL;
    const bool found = valid && limit_is_reached(limit, data.buf, (size_t)data.len);
    if (released) PyEval_RestoreThread(released);
    PyBuffer_Release(&data);
    return valid ? PyBool_FromLong(found) : NULL;
}

static bool can_add(const Py_buffer *target, const Py_buffer *source) {
    if (target->len != source->len) {
        PyErr_Format(PyExc_ValueError, "the target has %zd bytes and the source has %zd", target->len,
                     source->len);
        return false;
    }
    const uintptr_t to = (uintptr_t)target->buf, from = (uintptr_t)source->buf;
    return (to > from ? to - from : from - to) >= (size_t)target->len ||
           refuse("the target overlaps the source");
}

static bool read_factor(PyObject *object, uint8_t *factor) {
    int overflow; /* Then the value is -1, and is refused like any other out of range. */
    const long value = PyLong_AsLongAndOverflow(object, &overflow);
    if (value == -1 && PyErr_Occurred()) return false;
    *factor = (uint8_t)value;
    return *factor == value || refuse("the factor must be from 0 to 255");
}

static PyObject *py_are_equal(PyObject *module, PyObject *args) {
    Py_buffer one, other;
    if (!PyArg_ParseTuple(args, "y*y*", &one, &other)) return NULL;
    bool equal = one.len == other.len;
    if (equal && one.len) {
        PyThreadState *released = one.len > KEEP_GIL_BYTES ? PyEval_SaveThread() : NULL;
        equal = memcmp(one.buf, other.buf, (size_t)one.len) == 0;
        if (released) PyEval_RestoreThread(released);
    }
    PyBuffer_Release(&one);
    PyBuffer_Release(&other);
    return PyBool_FromLong(equal);
}

static PyObject *py_add_scaled(PyObject *module, PyObject *args) {
    Py_buffer target, source;
    PyObject *number;
    uint8_t factor;
    if (!PyArg_ParseTuple(args, "w*y*O", &target, &source, &number)) return NULL;
    const bool valid = read_factor(number, &factor) && can_add(&target, &source);
    if (valid && factor && target.len) {
        PyThreadState *released = target.len > KEEP_GIL_BYTES ? PyEval_SaveThread() : NULL;
        kernel_current()->add_scaled(target.buf, source.buf, (size_t)target.len, factor);
        if (released) PyEval_RestoreThread(released);
    }
    PyBuffer_Release(&target);
    PyBuffer_Release(&source);
    return valid ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_kernels(PyObject *module, PyObject *unused) {
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && kernel_at(i); i++) {
        PyObject *name = PyUnicode_FromString(kernel_at(i)->name);
        if (!name || PyList_Append(list, name) < 0) Py_CLEAR(list);
        Py_XDECREF(name);
    }
    return list;
}

static PyObject *py_kernel(PyObject *module, PyObject *args) {
    const char *name = NULL;
    if (!PyArg_ParseTuple(args, "|z", &name)) return NULL;
    if (name && !kernel_select(name))
        return PyErr_Format(PyExc_ValueError, "this CPU has no kernel '%s'", name);
    return PyUnicode_FromString(kernel_current()->name);
}

static PyObject *py_address(PyObject *module, PyObject *object) {
    Py_buffer memory;
    if (PyObject_GetBuffer(object, &memory, PyBUF_SIMPLE) < 0) return NULL;
    PyObject *address = PyLong_FromVoidPtr(memory.buf);
    PyBuffer_Release(&memory);
    return address;
}

static PyMethodDef gather_methods[] = {
    {"done", gather_done, METH_NOARGS, NULL},
    {"wait", gather_wait, METH_VARARGS, NULL},
    {0},
};
static PyType_Slot gather_slots[] = {{Py_tp_dealloc, gather_dealloc}, {Py_tp_methods, gather_methods}, {0}};
static PyType_Spec gather_spec = {"mithril_ckpt._native.Gather", sizeof(Gather), 0,
                                  Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, gather_slots};

static PyMethodDef functions[] = {
    {"are_equal", py_are_equal, METH_VARARGS, NULL},
    {"add_scaled", py_add_scaled, METH_VARARGS, NULL},
    {"address", py_address, METH_O, NULL},
    {"crc32c", WITH_KEYWORDS(py_crc32c), NULL},
    {"describe", py_describe, METH_VARARGS, NULL},
    {"gather", WITH_KEYWORDS(py_gather), NULL},
    {"kernel", py_kernel, METH_VARARGS, NULL},
    {"kernels", py_kernels, METH_NOARGS, NULL},
    {"memory_file", py_memory_file, METH_VARARGS, NULL},
    {"open_process", py_open_process, METH_VARARGS, NULL},
    {"prefer_node", py_prefer_node, METH_VARARGS, NULL},
    {"reaches", py_reaches, METH_VARARGS, NULL},
    {"scatter", py_scatter, METH_VARARGS, NULL},
    {"verify", py_verify, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "mithril_ckpt._native", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (!(gather_type = add_type(module, &gather_spec)) || !add_type(module, &mapping_spec) ||
                   PyModule_AddIntMacro(module, LAYOUT_MAX_DIMS) < 0))
        Py_CLEAR(module);
    return module;
}
