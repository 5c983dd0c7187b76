"""A model of which only the head trains, whose right value at any step is known, and what a node holds."""

import gc
from pathlib import Path

import torch
from torch import nn

import mithril_ckpt as mc

MIB = 1 << 20
# For `in_agents`, with the MiB that the node has room for.
LITTLE_MEMORY = """
import sys

if "mithril_ckpt.agent" in sys.orig_argv:
    from mithril_ckpt.tiers import shared_memory

    def allowances():
        held = sum(region.nbytes for region in list(shared_memory._open_regions))
        yield ({room} + 64 << 20) - held, "a test double of a small node"

    shared_memory.allowances = allowances
"""


class FineTune:
    """`salt` changes every value, and `rows` the size: the base has 4 KiB for each."""

    def __init__(self, *, declared=False, rows=2048, salt=0, blank=False):
        generator = torch.Generator().manual_seed(salt + 1000 * blank)
        base = [nn.Parameter(torch.randn(rows // 4, 1024, generator=generator), False) for _ in range(4)]
        self.model = nn.ParameterDict({f"base{at}": one for at, one in enumerate(base)})
        self.model["head"] = nn.Parameter(torch.randn(1000, generator=generator))
        self.optimizer = torch.optim.SGD([self.model["head"]], lr=0.5, momentum=0.5)
        self.state = {"model": mc.FrozenBase(self.model) if declared else self.model, "optim": self.optimizer}
        self.base_bytes = sum(one.nbytes for one in base)

    def step(self):
        self.model["head"].grad = self.model["head"].detach().cos()
        self.optimizer.step()

    def train(self, ckpt, steps, wait=None):
        for step in steps:
            self.step()
            handle = ckpt.save(step, self.state)
        handle.wait(wait)

    def assert_equals(self, weights):
        for name, parameter in self.model.items():
            assert torch.equal(parameter, weights[name]), name


def after(steps, **shape):
    run = FineTune(**shape)
    for _ in range(steps):
        run.step()
    return run


def shared_parts(root):
    """The name of each, with when its chunks were written."""
    folders = Path(root).glob("shared/*/c")
    return {one.parent.name: sorted(chunk.stat().st_mtime_ns for chunk in one.iterdir()) for one in folders}


def shared_memory(*pids, besides=()):
    """The size of each region that these processes hold, by its id."""
    gc.collect()
    sizes = {}
    for pid in pids:
        for path in Path(f"/proc/{pid}/fd").iterdir():
            try:
                if "mithril-slot" in str(path.readlink()):
                    sizes[path.stat().st_ino] = path.stat().st_size
            except FileNotFoundError:
                continue
    return {region: nbytes for region, nbytes in sizes.items() if region not in besides}
