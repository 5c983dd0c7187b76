"""Tensors of every awkward kind, and a slow, plain model of the image that they make."""

import numpy as np
import torch

from mithril_ckpt._native import crc32c  # tests/native/ checks it against an independent library.
from mithril_ckpt.snapshot.copy_plan import Batch, limit_for
from mithril_ckpt.state.tensors import DTYPE_NAMES
from mithril_ckpt.tiers.shared_memory import Region

BLOCK_BYTES = 4096


def noise(*shape, dtype=torch.uint8):
    count = int(np.prod(shape)) * dtype.itemsize
    data = np.random.default_rng([count, *shape]).integers(0, 256, count, np.uint8)
    return torch.tensor(data).view(dtype).view(shape).clone()


def awkward_tensors():
    grid = noise(6, 40, 50, dtype=torch.float32)
    return [
        noise(dtype=torch.float32),
        noise(1),
        noise(300_001)[1:],
        torch.nn.Parameter(noise(257, 129, dtype=torch.bfloat16)),
        torch.arange(77) % 3 == 0,
        noise(65, dtype=torch.float8_e4m3fn)[::2],
        noise(9, 7, dtype=torch.complex128).t(),
        noise(700, 450, dtype=torch.float32).t(),
        noise(8, 16, 3, 3, dtype=torch.float16).contiguous(memory_format=torch.channels_last),
        grid[1:, ::3, 5:45],
        grid.permute(2, 0, 1),
        grid[:, :, 7],
        grid[0, 0, :1].expand(5, 1000),
        grid[0].unfold(1, 7, 2),
        noise(4, 40_000)[:, :30_001],
        *(noise(n) for n in range(60, 70)),
    ]


def bytes_of(tensor):
    plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return plain.view(-1).view(torch.uint8).numpy().tobytes()


class Image:
    """A dirty slot, a batch in the middle of it, and what the slot should hold after the copy."""

    def __init__(self, tensors):
        sizes = np.array([tensor.nbytes for tensor in tensors], np.int64)
        padded = sizes + -sizes % 64
        offsets = BLOCK_BYTES + 128 + np.cumsum(padded) - padded
        stop = (int(padded.sum()) // BLOCK_BYTES + 4) * BLOCK_BYTES
        self.batch = Batch(tensors, offsets, sizes, BLOCK_BYTES, stop)
        self.memory = Region.allocate((stop // (2 << 20) + 1) * (2 << 20)).view
        self.memory[:] = b"\xaa" * len(self.memory)
        self.crcs = np.full(len(self.memory) // BLOCK_BYTES, 7, np.uint32)
        self.expect(tensors)

    def expect(self, tensors):
        self.expected = bytearray(b"\xaa" * len(self.memory))
        self.expected[self.batch.start : self.batch.stop] = bytes(self.batch.stop - self.batch.start)
        for tensor, offset in zip(tensors, self.batch.offsets, strict=True):
            self.expected[offset : offset + tensor.nbytes] = bytes_of(tensor)
        self.expected_crcs = np.full_like(self.crcs, 7)
        for at in range(self.batch.start, self.batch.stop, BLOCK_BYTES):
            block = bytes(self.expected[at : at + BLOCK_BYTES])
            self.expected_crcs[at // BLOCK_BYTES] = crc32c(block)

    def scan(self, *, infinity):
        """Have the copy flag each tensor that holds NaN, or perhaps infinity."""
        limits = [limit_for(DTYPE_NAMES[one.dtype], infinity=infinity) for one in self.batch.tensors]
        self.batch.limits, self.batch.flags = np.array(limits), np.zeros(len(limits), np.uint8)

    def start(self, copier, *, background=True):
        return copier.start(self.batch, self.memory, BLOCK_BYTES, self.crcs, background=background)

    def is_right(self):
        return bytes(self.memory) == self.expected and np.array_equal(self.crcs, self.expected_crcs)

    def runs(self):
        """Rows that put each tensor back whole."""
        offsets, sizes = self.batch.offsets, self.batch.sizes
        return np.stack((np.arange(len(sizes)), 0 * sizes, offsets, sizes), axis=1)

    def scatter(self, sink, runs=None):
        runs = self.runs() if runs is None else np.array(runs)
        window = memoryview(self.expected).toreadonly()
        return sink.scatter(window, 0, runs, BLOCK_BYTES, self.expected_crcs)
