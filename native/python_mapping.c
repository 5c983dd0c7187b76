/* A shared mapping of a file. Python's mmap will not do: it cannot align the address for huge pages,
 * it keeps a descriptor of its own, and in a forked child it unmaps whatever now lies at its address. */
#include "python_mapping.h"

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define HUGE_PAGE_BYTES ((size_t)2 << 20)
#define MAX_NUMA_NODES 1024
#define MPOL_PREFERRED 1

typedef struct {
    PyObject_HEAD
    char *address;
    Py_ssize_t nbytes;
    int writable;
    pid_t owner;
} Mapping;

static char *map_aligned(int fd, size_t nbytes, bool writable) {
    const size_t room_bytes = nbytes + HUGE_PAGE_BYTES;
    char *room = mmap(NULL, room_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED) return NULL;
    const size_t lead_bytes = -(uintptr_t)room % HUGE_PAGE_BYTES, page_bytes = (size_t)getpagesize();
    char *address = room + lead_bytes;
    if (mmap(address, nbytes, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED | MAP_FIXED, fd, 0) ==
        MAP_FAILED) {
        int error = errno;
        munmap(room, room_bytes);
        errno = error;
        return NULL;
    }
    madvise(address, nbytes, MADV_DONTFORK);
    madvise(address, nbytes, MADV_DONTDUMP);
    if (lead_bytes) munmap(room, lead_bytes);
    munmap(address + (nbytes + page_bytes - 1) / page_bytes * page_bytes, HUGE_PAGE_BYTES - lead_bytes);
    return address;
}

static PyObject *mapping_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    int fd, writable;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "inp", &fd, &nbytes, &writable)) return NULL;
    if (nbytes < 0) return PyErr_Format(PyExc_ValueError, "cannot map %zd bytes", nbytes);
    Mapping *self = (Mapping *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    if (!(self->address = nbytes ? map_aligned(fd, (size_t)nbytes, writable) : "")) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_DECREF(self);
        return NULL;
    }
    self->nbytes = nbytes;
    self->writable = writable;
    self->owner = getpid();
    return (PyObject *)self;
}

static void mapping_dealloc(PyObject *object) {
    Mapping *self = (Mapping *)object;
    PyTypeObject *type = Py_TYPE(object);
    if (self->nbytes && self->owner == getpid()) {
        Py_BEGIN_ALLOW_THREADS
        munmap(self->address, (size_t)self->nbytes);
        Py_END_ALLOW_THREADS
    }
    PyObject_Free(object);
    Py_DECREF(type);
}

static int mapping_buffer(PyObject *object, Py_buffer *view, int flags) {
    Mapping *self = (Mapping *)object;
    return PyBuffer_FillInfo(view, object, self->address, self->nbytes, !self->writable, flags);
}

static PyObject *mapping_advise(PyObject *object, PyObject *args) {
    Mapping *self = (Mapping *)object;
    int advice, error;
    Py_ssize_t start, stop;
    if (!PyArg_ParseTuple(args, "inn", &advice, &start, &stop)) return NULL;
    if (start < 0 || stop < start || stop > self->nbytes)
        return PyErr_Format(PyExc_ValueError, "the range lies outside the mapping");
    Py_BEGIN_ALLOW_THREADS
    error = madvise(self->address + start, (size_t)(stop - start), advice) ? errno : 0;
    Py_END_ALLOW_THREADS
    return PyLong_FromLong(error);
}

PyObject *py_prefer_node(PyObject *module, PyObject *args) {
    Py_buffer memory;
    int node;
    if (!PyArg_ParseTuple(args, "y*i", &memory, &node)) return NULL;
    unsigned long mask[MAX_NUMA_NODES / 64] = {0};
    int error = EINVAL;
    if (node >= 0 && node < MAX_NUMA_NODES) {
        mask[node / 64] = 1ul << node % 64;
        /* The kernel reads one bit fewer than it is told. */
        const unsigned long bits = MAX_NUMA_NODES + 1;
        error = syscall(SYS_mbind, memory.buf, memory.len, MPOL_PREFERRED, mask, bits, 0) ? errno : 0;
    }
    PyBuffer_Release(&memory);
    return PyLong_FromLong(error);
}

static PyMethodDef methods[] = {{"advise", mapping_advise, METH_VARARGS, NULL}, {0}};
static PyType_Slot slots[] = {
    {Py_tp_new, mapping_new},
    {Py_tp_dealloc, mapping_dealloc},
    {Py_bf_getbuffer, mapping_buffer},
    {Py_tp_methods, methods},
    {0},
};
PyType_Spec mapping_spec = {"mithril_ckpt._native.Mapping", sizeof(Mapping), 0, Py_TPFLAGS_DEFAULT, slots};
