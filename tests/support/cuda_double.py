"""A test double of torch's accelerator support, on top of the driver double in tests/native."""

import ctypes
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_long, c_size_t, c_void_p

import pytest
import torch

from mithril_ckpt.snapshot.copier import Copier
from mithril_ckpt.snapshot.copy_plan import HOST
from mithril_ckpt.snapshot.runtime import Runtime
from tests.support.compilers import ROOT, compile_c
from tests.support.images import noise

GPU, OTHER_GPU = torch.device("cuda", 0), torch.device("cuda", 1)
MAPPING_BYTES = 20 << 20  # torch's kLargeBuffer.
_CPU = torch.device("cpu")
_Callback = ctypes.CFUNCTYPE(None)
_SIGNATURES = {
    "count": (c_long, c_char_p),
    "set": (None, c_char_p, c_long),
    "await": (None, c_char_p, c_long),
    "check_copy": (None, c_void_p, c_void_p, c_size_t),
    "fail": (None, c_char_p, c_long),
    "ignore": (None, c_char_p, c_bool),
    "hold": (None, c_bool),
    "stream": (c_void_p, c_int),
    "call": (None, c_int, c_void_p, _Callback),
    "record": (c_size_t, c_int, c_void_p),
    "passed": (c_bool, c_int, c_void_p, c_size_t),
    "run": (None, c_int, c_void_p, c_size_t),
    "sync": (None, c_int, c_void_p, c_size_t),
    "wait": (None, c_int, c_void_p, c_void_p, c_size_t),
}
_callbacks = []  # A stream may call one at any later time.
both_copy_paths = pytest.mark.parametrize(
    "gpu", [{}, {"native": False}], ids=["native", "torch"], indirect=True
)


def build_driver_double(folder, version):
    source = ROOT / "tests/native/driver_double.c"
    flags = ["-O1", "-shared", "-fPIC", f"-DDRIVER_VERSION={version}"]
    return str(compile_c(folder / f"driver_double_{version}.so", *flags, source))


class StreamDouble:
    def __init__(self, library, device, handle):
        self._library, self._index, self.cuda_stream = library, device.index, handle

    def enqueue(self, work):
        """Stands for a kernel launch."""
        pending = [work]
        _callbacks.append(_Callback(lambda: pending.pop()()))
        self._library.double_call(self._index, self.cuda_stream, _callbacks[-1])

    def record(self):
        return EventDouble(self, self._library.double_record(self._index, self.cuda_stream))

    def advance(self):
        """The device happens to run this stream now, and only as much of the others as it waits for."""
        self._library.double_run(self._index, self.cuda_stream, self.record().ops)

    def wait_event(self, event):
        self._library.double_wait(self._index, self.cuda_stream, event.stream.cuda_stream, event.ops)

    def wait_stream(self, other):
        self.wait_event(other.record())


class EventDouble:
    def __init__(self, stream, ops):
        self.stream, self.ops = stream, ops

    def query(self):
        return self.stream._library.double_passed(self.stream._index, self.stream.cuda_stream, self.ops)

    def synchronize(self):
        self.stream._library.double_sync(self.stream._index, self.stream.cuda_stream, self.ops)


class RuntimeDouble(Runtime):
    """Its "device tensors" are CPU tensors whose storage is marked with a device."""

    def __init__(self, driver_library):
        self.driver_library = driver_library
        self.cache_is_what_fills_it = False  # Else tensors do, if the card is "full".
        self.expandable_segments = False
        self._library = ctypes.CDLL(driver_library)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(self._library, f"double_{name}")
            function.restype, function.argtypes = result, arguments
        self._library.double_reset()
        self.streams = {device: StreamDouble(self._library, device, 0) for device in self.visible_devices()}

    def visible_devices(self):
        return [GPU, OTHER_GPU]

    def device_of(self, tensor):
        return getattr(tensor.untyped_storage(), "double_device", _CPU)

    def locate(self, tensors, rows=None):
        located = super().locate(tensors, rows)
        located.places[:] = [HOST if d == _CPU else d.index for d in map(self.device_of, tensors)]
        return located

    def current_stream(self, device):
        return self.streams[device]

    def new_stream(self, device):
        return StreamDouble(self._library, device, self._library.double_stream(device.index))

    def copy(self, device, pairs, stream):
        def run():
            for target, source in pairs:
                self._library.double_check_copy(target.data_ptr(), source.data_ptr(), source.nbytes)
                target.copy_(source)

        stream.enqueue(run)

    def contiguous(self, tensor):
        if not tensor.is_contiguous():
            self._allocate()
        return tensor.contiguous()

    def release_cache(self):
        self.set("cache releases", self.count("cache releases") + 1)
        if self.cache_is_what_fills_it:
            self.set("full", 0)

    def _allocate(self):
        if self.count("full") and not self.cache_is_what_fills_it:
            self.set("refusals", self.count("refusals") + 1)
            raise torch.OutOfMemoryError("the double's card is full")

    def record(self, device, stream):
        return stream.record()

    def to_device(self, tensor, device=GPU):
        self._allocate()
        storage = tensor.untyped_storage().clone()
        if self.expandable_segments and storage.nbytes() > MAPPING_BYTES:
            self.set("seam", storage.data_ptr() + MAPPING_BYTES)
        storage.double_device = device
        moved = torch.empty(0, dtype=tensor.dtype)
        return moved.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def to_host(self, tensor):
        self.streams[self.device_of(tensor)].advance()
        return tensor.clone()

    def count(self, name):
        return self._library.double_count(name.encode())

    def set(self, name, value):
        self._library.double_set(name.encode(), value)

    def await_count(self, name, value):
        self._library.double_await(name.encode(), value)
        assert self.count(name) >= value, name

    def fail(self, call, nth=1):
        self._library.double_fail(call.encode(), nth)

    @contextmanager
    def without(self, call):
        self._library.double_ignore(call.encode(), True)
        try:
            yield
        finally:
            self._library.double_ignore(call.encode(), False)

    @contextmanager
    def held(self):
        """Background threads that wait for the device get nowhere, so they cannot hide a missing wait."""
        self._library.double_hold(True)
        try:
            yield
        finally:
            self._library.double_hold(False)


class OptimizerDouble(torch.optim.Optimizer):
    """Its step is enqueued on the double's stream, as a real one is on a GPU's."""

    def __init__(self, parameters, gpu):
        super().__init__(parameters, {})
        self.gpu = gpu

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.gpu.streams[GPU].enqueue(lambda data=parameter.data: data.add_(1))


def ready(gpu, image, **options):
    """A copier that has pinned the slot and passed its self-check, and the slot dirty again."""
    copier = Copier(2, runtime=gpu, **options)
    copier.pin(image.memory, map(gpu.device_of, image.batch.tensors))
    dirty = bytes(image.memory)
    image.start(copier).wait()
    image.memory[:], image.crcs[:] = dirty, 7
    return copier


def weights(gpu):
    return [gpu.to_device(noise(n)) for n in (100, 200, 700_000, 300_000, 50)]
