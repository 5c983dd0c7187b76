"""The few calls of NCCL's C interface that a replica group needs, in the library that torch has loaded.

torch's ProcessGroupNCCL will not do, even with a non-blocking communicator:

- Its first collective waits for the connection while it holds the lock that its `abort` needs, and nothing
  else tells whether the connection is ready. So a peer that is lost just then holds it for half an hour.
- Its watchdog can be set only through the environment, which the user's own groups read too.
"""

import ctypes
from contextlib import suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from functools import cache

import torch

_SUCCESS, _IN_PROGRESS = 0, 7
_SUM = 0
_DATA_TYPES = {torch.int64: 4, torch.float16: 6, torch.float32: 7, torch.float64: 8, torch.bfloat16: 9}
_CONFIG_MAGIC, _CONFIG_VERSION = 0xCAFEBEEF, 21400


class NcclError(RuntimeError):
    """What NCCL reported. The communicator is good only for `abort` from then on."""


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", c_ubyte * 128),)


class _Config(ctypes.Structure):
    """`ncclConfig_t` as NCCL 2.14 had it. Later versions fill in their defaults for the rest."""

    _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int))


_SIGNATURES = {
    "ncclGetUniqueId": (c_int, POINTER(_UniqueId)),
    "ncclCommInitRankConfig": (c_int, POINTER(c_void_p), c_int, _UniqueId, c_int, POINTER(_Config)),
    "ncclCommGetAsyncError": (c_int, c_void_p, POINTER(c_int)),
    "ncclAllReduce": (c_int, c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "ncclCommAbort": (c_int, c_void_p),
    "ncclGetErrorString": (c_char_p, c_int),
    "ncclGetLastError": (c_char_p, c_void_p),
}


@cache
def library() -> ctypes.CDLL | None:
    """torch's own NCCL, or the system's if torch has it linked in and hidden. Calls release the GIL."""
    for path in (torch._C.__file__, "libnccl.so.2"):
        with suppress(OSError, AttributeError):
            return _declared(ctypes.CDLL(path))
    return None


def _declared(loaded: ctypes.CDLL) -> ctypes.CDLL:
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


class Communicator:
    """Owns one non-blocking communicator. Only one thread may call it, and only `abort` waits.

    After `connect` or `all_reduce`, nothing but `abort` may follow until `ready` has returned true.
    """

    def __init__(self, nccl: ctypes.CDLL) -> None:
        self._nccl, self._handle = nccl, c_void_p()

    def make_id(self) -> bytes:
        """For the first rank, which passes it on to the others."""
        made = _UniqueId()
        self._check(self._nccl.ncclGetUniqueId(byref(made)))
        return bytes(made)

    def connect(self, unique_id: bytes, index: int, size: int) -> None:
        """On the calling thread's current device."""
        config = _Config(ctypes.sizeof(_Config), _CONFIG_MAGIC, _CONFIG_VERSION, blocking=0)
        given = _UniqueId.from_buffer_copy(unique_id)
        self._check(self._nccl.ncclCommInitRankConfig(byref(self._handle), size, given, index, byref(config)))

    def all_reduce(self, tensor: torch.Tensor, stream: int) -> None:
        """Sum in place. The kernel is on `stream` once `ready`; the tensor must outlive it."""
        address, kind = tensor.data_ptr(), _DATA_TYPES[tensor.dtype]
        self._check(
            self._nccl.ncclAllReduce(address, address, tensor.numel(), kind, _SUM, self._handle, stream)
        )

    def ready(self) -> bool:
        """Whether the last call has taken effect. Raises if it, or the network since, has failed."""
        state = c_int()
        self._check(self._nccl.ncclCommGetAsyncError(self._handle, byref(state)))
        return self._check(state.value)

    def abort(self) -> None:
        """End the connection and any kernel at once, then wait until their memory is freed."""
        handle, self._handle = self._handle, c_void_p()
        if handle:
            self._nccl.ncclCommAbort(handle)

    def _check(self, result: int) -> bool:
        if result not in (_SUCCESS, _IN_PROGRESS):
            kind, detail = self._nccl.ncclGetErrorString(result), self._nccl.ncclGetLastError(None)
            words = b": ".join(filter(None, (b"NCCL", kind, detail))).decode(errors="replace")
            raise NcclError(" ".join(words.split()))
        return result == _SUCCESS
