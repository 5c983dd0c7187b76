"""A mutex that tells an agent at once when its trainer dies.

A trainer holds a robust mutex in memory that it shares with its agent, and the agent blocks on it. The
kernel releases such a mutex as soon as a dying process's thread exits. A socket or a pidfd reports the
death only after the process's memory has been unmapped, which takes longer the larger the model is.
"""

import ctypes
import mmap
import os

from mithril_ckpt.errors import CheckpointError

_PTHREAD_PROCESS_SHARED = _PTHREAD_MUTEX_ROBUST = 1
_libc = ctypes.CDLL(None)


class Lifeline:
    """A robust mutex in a page of shared memory. The thread that takes it must be the one to drop it."""

    def __init__(self, descriptor: int) -> None:
        self._page = mmap.mmap(descriptor, mmap.PAGESIZE)
        self._mutex = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(self._page)))

    def initialize(self) -> None:
        attributes = (ctypes.c_long * 8)()
        _libc.pthread_mutexattr_init(attributes)
        _libc.pthread_mutexattr_setpshared(attributes, _PTHREAD_PROCESS_SHARED)
        _libc.pthread_mutexattr_setrobust(attributes, _PTHREAD_MUTEX_ROBUST)
        if error := _libc.pthread_mutex_init(self._mutex, attributes):
            raise CheckpointError(f"This kernel offers no robust mutex ({os.strerror(error)}); use Linux's.")

    def take(self) -> None:
        """Returns once the holder has dropped it or died."""
        _libc.pthread_mutex_lock(self._mutex)

    def drop(self) -> None:
        _libc.pthread_mutex_unlock(self._mutex)
        self._page.close()
