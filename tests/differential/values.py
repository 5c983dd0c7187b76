"""The ordinary values that scripts keep beside a model. Each is a function of a number, such as the step."""

import argparse
import dataclasses
import datetime
import enum
import io
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import PosixPath

import numpy as np
import torch
from omegaconf import OmegaConf
from pytorch_optimizer.optimizer.scion import LMONorm


class Phase(enum.Enum):
    WARMUP = "warmup"
    STEADY = "steady"
    DECAY = "decay"


class Level(enum.IntEnum):
    LOW = 0
    HIGH = 1


@dataclasses.dataclass(frozen=True)
class Shape:
    layers: int
    widths: tuple


@dataclasses.dataclass
class Progress:
    step: int
    phase: Phase
    shape: Shape
    best: torch.Tensor


def _stream(n):
    stream = io.BytesIO(b"position" * n)
    stream.seek(n)
    return stream


PLAIN = {
    "numbers": lambda n: [n, -0.0, float("nan"), 2**70 + n, complex(n, 1), None, n % 2 == 0],
    "history": lambda n: {step: {"loss": step / 7} for step in range(n)},
    "containers": lambda n: (deque(range(n), 3), Counter("ab" * n), {n}, OrderedDict(b=n, a=b"\0")),
    "by_class": lambda n: defaultdict(list, {(1, "a"): [n]}),
    "arrays": lambda n: [np.full((2, 3), n, order="F"), np.float32(n)],
    "tensors": lambda n: [torch.arange(24.0).add(n).view(2, 3, 4).permute(2, 0, 1), torch.tensor(n)],
    "sparse": lambda n: torch.eye(3).mul(n + 1).to_sparse(),
    "torch_types": lambda n: [torch.Size([n]), torch.bfloat16, torch.device("cpu")],
    "path": lambda n: PosixPath(f"/data/shard-{n}"),
    "namespace": lambda n: argparse.Namespace(lr=n / 10, tags=["a"] * n),
    "dates": lambda n: [
        datetime.datetime(2024, 1, 1 + n, 3, tzinfo=datetime.UTC),
        datetime.date(2024, 2, 1 + n),
        datetime.timedelta(seconds=n / 3),
    ],
    "stream": _stream,
}
# Where nothing gives the class, these come back as plain data, with a warning.
OF_CLASSES = {
    "dataclass": lambda n: Progress(n, list(Phase)[n % 3], Shape(n, (n, 2)), torch.full((2,), n / 3)),
    "enum": lambda n: [list(Phase)[n % 3], Level(n % 2)],
    "omegaconf": lambda n: OmegaConf.create({"lr": n / 10, "model": {"dims": [n, 2]}, "peak": "${lr}"}),
}
VALUES = PLAIN | OF_CLASSES
CLASSES = [Phase, Level, Shape, Progress, LMONorm]
