"""What the checks do to a GPU, and ask of the engine's copies. In a rehearsal there is nothing to do."""

import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib.metadata import distributions
from unittest import mock

import pytest
import torch

import mithril_ckpt as mc
from mithril_ckpt.snapshot.backends import NativeBackend, TorchBackend
from mithril_ckpt.snapshot.copier import Copier
from mithril_ckpt.snapshot.devices import STAGING_BYTES
from mithril_ckpt.tiers.shared_memory import available_bytes

ON_GPU = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device"),
]
_CYCLES_PER_S = 2e9  # No card's clock is much faster.


def needs(*packages):
    """Marks for a check of a training stack. The runner accepts a skip with this reason."""
    missing = [name for name in packages if not any(distributions(name=name))]
    return [*ON_GPU, pytest.mark.skipif(bool(missing), reason=f"this machine has no {' or '.join(missing)}")]


def keep_busy(device, seconds):
    """Work for the current stream, so that the host runs ahead. Returns a test of whether it is still on."""
    if device.type != "cuda":
        return lambda: True
    torch.cuda._sleep(int(seconds * _CYCLES_PER_S))
    end = torch.cuda.current_stream().record_event()
    return lambda: not end.query()


def finish_stream(device):
    """Waits for the current stream alone, and so not for the engine's copies."""
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()


def free_bytes(device):
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_bytes()


def fill(device):
    """Tensors that leave too little of the card for the engine's staging buffer."""
    if device.type != "cuda":
        return []
    torch.cuda.empty_cache()
    spare = torch.empty(STAGING_BYTES // 2, dtype=torch.uint8, device=device)
    filler, nbytes = [], free_bytes(device)
    while nbytes >= 256 << 10:
        try:
            filler.append(torch.empty(nbytes, dtype=torch.uint8, device=device))
        except torch.OutOfMemoryError:
            nbytes //= 2
    del spare
    torch.cuda.empty_cache()
    assert free_bytes(device) < STAGING_BYTES, f"the card still has {free_bytes(device)} bytes free"
    return filler


@dataclass
class Watched:
    """What the engine has done inside `watch_engine`."""

    caught: list[warnings.WarningMessage]
    backends: list[str] = field(default_factory=list)  # The description of each that it has used, in turn.
    background_copies: list = field(default_factory=list)

    def warnings(self):
        said = (str(each.message) for each in self.caught if each.category is mc.CheckpointWarning)
        return [text for text in said if not text.startswith("save() waited")]  # That is a slow disk.

    def assert_native(self, device):
        """A fall-back keeps the bytes right, so without this a check would pass on torch's copies."""
        assert not self.warnings(), f"the engine warned: {self.warnings()}"
        kinds = {description.split()[0] for description in self.backends}
        assert kinds == ({"native"} if device.type == "cuda" else set()), f"copied by {set(self.backends)}"


@contextmanager
def watch_engine():
    def noting_backend(method):
        def call(backend, *args, **kwargs):
            watched.backends.append(backend.description)
            return method(backend, *args, **kwargs)

        return call

    def noting_copy(*args, background):
        copy = start(*args, background=background)
        if background:
            watched.background_copies[:] = [copy]  # Only the newest, since a copy holds its slot.
        return copy

    start = Copier.start
    with ExitStack() as stack:
        watched = Watched(stack.enter_context(warnings.catch_warnings(record=True)))
        warnings.simplefilter("always", mc.CheckpointWarning)
        stack.enter_context(mock.patch.object(Copier, "start", noting_copy))
        for kind in (NativeBackend, TorchBackend):
            for name in ("download", "upload"):
                stack.enter_context(mock.patch.object(kind, name, noting_backend(getattr(kind, name))))
        yield watched
