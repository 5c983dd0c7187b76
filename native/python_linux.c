/* System calls that Python has only if the headers that it was built against had them. conda-forge and uv
 * build against old ones, and conda's compilers bring the same to us, so the numbers are given here. */
#include "python_linux.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif
#define MEMFD_CLOEXEC 1u
#define MEMFD_ALLOW_SEALING 2u
#define ADD_SEALS 1033
#define SEAL_SEALS 1
#define SEAL_SHRINK 2

PyObject *py_memory_file(PyObject *module, PyObject *args) {
    const char *name;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "sn", &name, &nbytes)) return NULL;
    const int fd = (int)syscall(SYS_memfd_create, name, MEMFD_CLOEXEC | MEMFD_ALLOW_SEALING);
    if (fd < 0) return PyErr_SetFromErrno(PyExc_OSError);
    if (ftruncate(fd, nbytes) || fcntl(fd, ADD_SEALS, SEAL_SHRINK | SEAL_SEALS)) {
        PyErr_SetFromErrno(PyExc_OSError);
        close(fd);
        return NULL;
    }
    return PyLong_FromLong(fd);
}

PyObject *py_open_process(PyObject *module, PyObject *args) {
    int pid;
    if (!PyArg_ParseTuple(args, "i", &pid)) return NULL;
    const long fd = syscall(SYS_pidfd_open, pid, 0);
    return fd < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(fd);
}
