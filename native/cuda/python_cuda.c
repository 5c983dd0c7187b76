/* mithril_ckpt._cuda. The classes are described in _cuda.pyi.
 *
 * Every driver call is made without the GIL. A forked child inherits these objects but no usable
 * driver, so there they are dropped without a call. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdlib.h>
#include <unistd.h>

#include "../python_tables.h"
#include "transfer.h"

#define MAX_STAGING_BYTES (256 << 20)
#define WITHOUT_GIL(statement) \
    do {                       \
        Py_BEGIN_ALLOW_THREADS \
        statement;             \
        Py_END_ALLOW_THREADS   \
    } while (0)

typedef struct {
    PyObject_HEAD
    struct device device;
    pid_t owner;
} Device;

typedef struct {
    PyObject_HEAD
    Device *device;
    Py_buffer memory;
} Pin;

typedef struct {
    PyObject_HEAD
    Device *device;
    struct transfer transfer;
    struct device_run *runs;
    Py_buffer memory, layouts;
    PyObject *keep;
} Transfer;

static PyTypeObject *pin_type, *transfer_type;
static PyObject *driver_error, *device_full;

static PyObject *raise_failure(const Device *device, struct failure failure) {
    const char *name = NULL;
    if (!failure.code) return PyErr_Format(driver_error, "%s", failure.what);
    WITHOUT_GIL(device->device.driver.cuGetErrorName(failure.code, &name));
    return PyErr_Format(failure.code == OUT_OF_MEMORY ? device_full : driver_error, "%s returned %s (%u)",
                        failure.what, name ? name : "an error", failure.code);
}

static bool is_ours(const Device *device) {
    if (device->owner == getpid()) return true;
    PyErr_SetString(driver_error, "CUDA cannot be used in a forked process");
    return false;
}

static void free_object(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    PyObject_Free(object);
    Py_DECREF(type);
}

static void pin_dealloc(PyObject *object) {
    Pin *self = (Pin *)object;
    if (self->device && self->device->owner == getpid())
        WITHOUT_GIL(device_unpin(&self->device->device, self->memory.buf));
    PyBuffer_Release(&self->memory);
    Py_XDECREF((PyObject *)self->device);
    free_object(object);
}

static PyObject *py_transfer_guard(PyObject *object, PyObject *args) {
    Transfer *self = (Transfer *)object;
    unsigned long long stream;
    if (!PyArg_ParseTuple(args, "K", &stream) || !is_ours(self->device)) return NULL;
    WITHOUT_GIL(transfer_guard(&self->transfer, (cu_stream)stream));
    Py_RETURN_NONE;
}

static PyObject *py_transfer_done(PyObject *object, PyObject *unused) {
    Transfer *self = (Transfer *)object;
    return is_ours(self->device) ? PyBool_FromLong(transfer_done(&self->transfer)) : NULL;
}

static PyObject *py_transfer_wait(PyObject *object, PyObject *unused) {
    Transfer *self = (Transfer *)object;
    struct failure failure = {0};
    if (!is_ours(self->device)) return NULL;
    WITHOUT_GIL(transfer_wait(&self->transfer, &failure));
    PyBuffer_Release(&self->memory);
    Py_CLEAR(self->keep);
    return failure.what ? raise_failure(self->device, failure) : Py_NewRef(Py_None);
}

static void drop_gate(PyObject *capsule) { Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule)); }

static PyObject *py_transfer_gate(PyObject *object, PyObject *unused) {
    PyObject *capsule = PyCapsule_New(&((Transfer *)object)->transfer.gate, GATE_CAPSULE, drop_gate);
    if (capsule) PyCapsule_SetContext(capsule, Py_NewRef(object));
    return capsule;
}

static void transfer_dealloc(PyObject *object) {
    Transfer *self = (Transfer *)object;
    if (self->device->owner == getpid()) WITHOUT_GIL(transfer_destroy(&self->transfer));
    free(self->runs);
    PyBuffer_Release(&self->memory);
    PyBuffer_Release(&self->layouts);
    Py_XDECREF(self->keep);
    Py_DECREF(self->device);
    free_object(object);
}

static PyObject *device_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    const char *library;
    int ordinal;
    struct failure failure = {0};
    if (!PyArg_ParseTuple(args, "si", &library, &ordinal)) return NULL;
    Device *self = (Device *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->owner = getpid();
    WITHOUT_GIL(device_open(&self->device, library, ordinal, &failure));
    if (failure.what) {
        raise_failure(self, failure);
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void device_dealloc(PyObject *object) {
    Device *self = (Device *)object;
    if (self->owner == getpid()) WITHOUT_GIL(device_close(&self->device));
    free_object(object);
}

static PyObject *py_device_bus_id(PyObject *object, PyObject *unused) {
    return PyUnicode_FromString(((Device *)object)->device.bus_id);
}

static PyObject *py_device_can_batch(PyObject *object, PyObject *unused) {
    return PyBool_FromLong(device_can_batch(&((Device *)object)->device));
}

static PyObject *py_device_prepare(PyObject *object, PyObject *args) {
    Device *self = (Device *)object;
    const char *image;
    Py_ssize_t staging_bytes;
    struct failure failure = {0};
    if (!PyArg_ParseTuple(args, "yn", &image, &staging_bytes) || !is_ours(self)) return NULL;
    if (staging_bytes < 64 || staging_bytes % 64 || staging_bytes > MAX_STAGING_BYTES || self->device.stream)
        return PyErr_Format(PyExc_ValueError, "prepare once, with a staging size of 64 B to 256 MiB");
    WITHOUT_GIL(device_prepare(&self->device, image, (size_t)staging_bytes, &failure));
    return failure.what ? raise_failure(self, failure) : Py_NewRef(Py_None);
}

static PyObject *py_device_pin(PyObject *object, PyObject *memory) {
    Device *self = (Device *)object;
    struct failure failure = {0};
    Pin *pin = is_ours(self) ? (Pin *)PyType_GenericAlloc(pin_type, 0) : NULL;
    if (pin && PyObject_GetBuffer(memory, &pin->memory, PyBUF_WRITABLE) == 0) {
        WITHOUT_GIL(device_pin(&self->device, pin->memory.buf, (size_t)pin->memory.len, &failure));
        if (!failure.what) {
            pin->device = (Device *)Py_NewRef(object);
            return (PyObject *)pin;
        }
        raise_failure(self, failure);
    }
    Py_XDECREF((PyObject *)pin);
    return NULL;
}

static bool start(Transfer *self, struct transfer_request request, const Py_buffer *runs) {
    const Py_buffer *layouts = &self->layouts;
    if (!is_table(runs, sizeof(struct run_row), "runs") ||
        !is_table(layouts, sizeof(struct layout), "layouts"))
        return false;
    const struct run_row *rows = runs->buf;
    request.run_count = (size_t)runs->len / sizeof *rows;
    struct device_run *list = self->runs = malloc((request.run_count + 1) * sizeof *list);
    if (!list) return PyErr_NoMemory();
    for (size_t i = 0; i < request.run_count; i++)
        list[i] = (struct device_run){(uint64_t)rows[i].address, rows[i].position, rows[i].nbytes, NULL};
    struct failure failure = {0};
    for (size_t i = 0; i < (size_t)layouts->len / sizeof(struct layout); i++) {
        const struct layout *layout = (const struct layout *)layouts->buf + i;
        if ((uint64_t)layout->run < request.run_count)
            list[layout->run].layout = layout;
        else
            fail(&failure, "a layout names no run", 0);
    }
    request.runs = list;
    request.memory = self->memory.buf;
    request.memory_bytes = self->memory.len;
    if (!failure.what)
        WITHOUT_GIL(transfer_start(&self->transfer, &self->device->device, &request, &failure));
    return !failure.what || raise_failure(self->device, failure);
}

static PyObject *py_device_transfer(PyObject *object, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"memory",  "runs",      "layouts",     "after", "upload",
                            "batched", "pin_bytes", "bytes_per_s", "keep",  NULL};
    PyObject *memory, *layouts, *keep;
    Py_buffer runs;
    unsigned long long after;
    long long pin_bytes;
    double bytes_per_s;
    int upload, batched;
    if (!is_ours((Device *)object) ||
        !PyArg_ParseTupleAndKeywords(args, kwargs, "Oy*OKppLdO", names, &memory, &runs, &layouts, &after,
                                     &upload, &batched, &pin_bytes, &bytes_per_s, &keep))
        return NULL;
    Transfer *self = (Transfer *)PyType_GenericAlloc(transfer_type, 0);
    if (self) {
        self->device = (Device *)Py_NewRef(object);
        self->keep = Py_NewRef(keep);
        const struct transfer_request request = {.pin_bytes = pin_bytes,
                                                 .upload = upload,
                                                 .batched = batched,
                                                 .bytes_per_s = bytes_per_s,
                                                 .after = (cu_stream)after};
        if (PyObject_GetBuffer(memory, &self->memory, upload ? PyBUF_SIMPLE : PyBUF_WRITABLE) < 0 ||
            PyObject_GetBuffer(layouts, &self->layouts, PyBUF_SIMPLE) < 0 || !start(self, request, &runs))
            Py_CLEAR(self);
    }
    PyBuffer_Release(&runs);
    return (PyObject *)self;
}

#define MADE_BY_DEVICE (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION)

static PyType_Slot pin_slots[] = {{Py_tp_dealloc, pin_dealloc}, {0}};
static PyType_Spec pin_spec = {"mithril_ckpt._cuda.Pin", sizeof(Pin), 0, MADE_BY_DEVICE, pin_slots};

static PyMethodDef transfer_methods[] = {
    {"done", py_transfer_done, METH_NOARGS, NULL},
    {"gate", py_transfer_gate, METH_NOARGS, NULL},
    {"guard", py_transfer_guard, METH_VARARGS, NULL},
    {"wait", py_transfer_wait, METH_NOARGS, NULL},
    {0},
};
static PyType_Slot transfer_slots[] = {
    {Py_tp_dealloc, transfer_dealloc}, {Py_tp_methods, transfer_methods}, {0}};
static PyType_Spec transfer_spec = {"mithril_ckpt._cuda.Transfer", sizeof(Transfer), 0, MADE_BY_DEVICE,
                                    transfer_slots};

static PyMethodDef device_methods[] = {
    {"bus_id", py_device_bus_id, METH_NOARGS, NULL},
    {"can_batch", py_device_can_batch, METH_NOARGS, NULL},
    {"pin", py_device_pin, METH_O, NULL},
    {"prepare", py_device_prepare, METH_VARARGS, NULL},
    {"transfer", WITH_KEYWORDS(py_device_transfer), NULL},
    {0},
};
static PyType_Slot device_slots[] = {
    {Py_tp_new, device_new}, {Py_tp_dealloc, device_dealloc}, {Py_tp_methods, device_methods}, {0}};
static PyType_Spec device_spec = {"mithril_ckpt._cuda.Device", sizeof(Device), 0, Py_TPFLAGS_DEFAULT,
                                  device_slots};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "mithril_ckpt._cuda", .m_size = -1};

PyMODINIT_FUNC PyInit__cuda(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        (!(driver_error = PyErr_NewException("mithril_ckpt._cuda.DriverError", PyExc_RuntimeError, NULL)) ||
         PyModule_AddObjectRef(module, "DriverError", driver_error) < 0 ||
         !(device_full = PyErr_NewException("mithril_ckpt._cuda.DeviceFull", driver_error, NULL)) ||
         PyModule_AddObjectRef(module, "DeviceFull", device_full) < 0 ||
         !(pin_type = add_type(module, &pin_spec)) || !(transfer_type = add_type(module, &transfer_spec)) ||
         !add_type(module, &device_spec)))
        Py_CLEAR(module);
    return module;
}
