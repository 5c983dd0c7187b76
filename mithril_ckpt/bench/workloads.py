"""The states that are saved: random, and different at every save in all that trains."""

import copy
import math
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from mithril_ckpt._native import crc32c
from mithril_ckpt.bench.settings import GPT2_BYTES
from mithril_ckpt.errors import Damaged
from mithril_ckpt.state.markers import FrozenBase

SMALL_BYTES = 4096
_LARGE_TENSORS = 8
_TRAINABLE_SHARE = 0.01
_TRAINING_TOKENS = {"cpu": 64, "cuda": 8192}
_VOCABULARY, _CONTEXT, _WIDTH, _LAYERS, _HEADS = 50257, 1024, 768, 12, 12


class Transformer(nn.Module):
    """GPT-2 small at scale 1. At any scale it has the same 148 parameters, in the same proportions."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        width = max(1, round(_WIDTH * scale))
        self.tokens = nn.Embedding(_VOCABULARY * width // _WIDTH, width)
        self.positions = nn.Embedding(_CONTEXT * width // _WIDTH, width)
        heads = math.gcd(width, _HEADS)
        layers = [
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(_LAYERS)
        ]
        self.layers = nn.Sequential(*layers, nn.LayerNorm(width))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.layers(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]])
        return nn.functional.cross_entropy((hidden @ self.tokens.weight.T).flatten(0, 1), tokens.flatten())


def _unallocated_model(nbytes: int) -> Transformer:
    """With AdamW's state it has that many bytes."""
    with torch.device("meta"):
        return Transformer(math.sqrt(nbytes / GPT2_BYTES))


class Workload:
    """One rank's state. Its keys are this rank's own, as a pipeline stage's are, so nothing is replicated."""

    changes = 0  # How often it has changed or trained.

    def __init__(
        self, mix: str, nbytes: int, device: torch.device, rank: int, *, blank: bool = False
    ) -> None:
        self.device = device
        self.state: dict[str, Any]
        if mix == "gpt2":
            self.model = _unallocated_model(nbytes)
            self._allocate()
            self.state = {f"model{rank}": self.model, f"optim{rank}": self.optimizer}
        else:
            count = _LARGE_TENSORS if mix == "large" else max(1, nbytes // SMALL_BYTES)
            words = nbytes // count // 4 if mix == "large" else SMALL_BYTES // 4
            self.tensors = [torch.empty(words, device=device) for _ in range(count)]
            self.state = {f"tensors{rank}": {f"t{index}": one for index, one in enumerate(self.tensors)}}
        self._fill(blank=blank)

    def _fill(self, *, blank: bool) -> None:
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors)
        for tensor in self.tensors:
            if blank:
                tensor.zero_()
            else:  # Positive, as second moments and step counts must be.
                tensor.uniform_(*((1e-3, 2e-2) if tensor.ndim else (100, 1000)))

    def _allocate(self) -> None:
        """The model, and AdamW's state for the parameters that train."""
        self.model.to_empty(device=self.device)
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
        self.tensors = []
        for parameter in trained:
            moments = {name: torch.empty_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            state = self.optimizer.state[parameter] = {"step": parameter.new_empty(()), **moments}
            self.tensors += [parameter.detach(), *state.values()]

    def forget_moments(self) -> None:
        """As before a new run's first step. From here on, `tensors` are only the parameters."""
        self.optimizer.state.clear()
        self.tensors = [parameter.detach() for parameter in self.model.parameters()]

    def plain(self) -> dict[str, Any]:
        """For checkpointers that take no live objects. It shares the state's memory."""
        return {key: one if isinstance(one, dict) else one.state_dict() for key, one in self.state.items()}

    def change(self) -> None:
        """Every number that trains."""
        self.scramble()

    def scramble(self) -> None:
        """Every number, so that a restore has to bring all of them back."""
        self._flip(self.tensors)

    def _flip(self, tensors: list[torch.Tensor]) -> None:
        """Flipping random low bits is ten times faster than drawing new numbers."""
        bits = random.randrange(1, 1 << 16)
        for tensor in tensors:
            tensor.view(torch.int32).bitwise_xor_(bits)
        self.changes += 1

    def train(self, guard: Callable[[], AbstractContextManager[object]] = nullcontext) -> None:
        """One real step, whose optimizer runs inside `guard`."""
        tokens = _TRAINING_TOKENS[self.device.type]
        length = min(tokens, self.model.positions.num_embeddings)
        batch = torch.randint(
            self.model.tokens.num_embeddings, (tokens // length, length), device=self.device
        )
        self.optimizer.zero_grad(set_to_none=False)
        self.model(batch).backward()
        with guard():
            self.optimizer.step()
        self.changes += 1

    def fingerprint(self) -> int:
        checksum = 0
        for tensor in self.tensors:
            checksum = crc32c(tensor.cpu().numpy(), checksum)
        return checksum

    def check(self, fingerprint: int, restorer: str) -> None:
        if self.fingerprint() != fingerprint:
            raise Damaged(f"{restorer} restored other values than were saved, so its time means nothing")


class Weights(Workload):
    """A model without its optimizer, as a follower asks for it."""

    def __init__(self, model: Transformer) -> None:
        self.model, self.tensors = model, [parameter.detach() for parameter in model.parameters()]
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors)

    @classmethod
    def blank(cls, nbytes: int) -> "Weights":
        """For the model of a state of that size."""
        weights = cls(_unallocated_model(nbytes).to_empty(device="cpu"))
        weights._fill(blank=True)
        return weights


class Growing(Workload):
    """Gains a tensor at each of its first `steps` changes, from half of `nbytes` to all."""

    def __init__(self, nbytes: int, steps: int, device: torch.device, rank: int) -> None:
        self.device = device
        words = [nbytes // 8, *[nbytes // 8 // max(1, steps)] * max(1, steps)]
        self.tensors = [torch.empty(count, device=device) for count in words]
        self._fill(blank=False)
        kept = len(words) - steps
        self.tensors, self._coming = self.tensors[:kept], self.tensors[kept:]
        self.state = {f"tensors{rank}": self.tensors}

    def change(self) -> None:
        self.tensors += [self._coming.pop()] if self._coming else []
        self.scramble()


class FineTune(Workload):
    """A frozen transformer with two adapters for each layer. With AdamW's state they are 1% of the bytes."""

    def __init__(self, nbytes: int, device: torch.device, rank: int) -> None:
        self.device, self._key = device, f"model{rank}"
        base_bytes, adapters = (1 - _TRAINABLE_SHARE) * nbytes, 2 * _LAYERS
        words = max(1, round((_TRAINABLE_SHARE * nbytes / adapters / 4 - 1) / 3))
        with torch.device("meta"):
            self.model = model = Transformer(math.sqrt(3 * base_bytes / GPT2_BYTES))
            # The width is a whole number, so the vocabulary makes up the size.
            tokens, width = model.tokens.weight.shape
            missing_bytes = base_bytes - sum(parameter.nbytes for parameter in model.parameters())
            model.tokens = nn.Embedding(max(1, tokens + round(missing_bytes / 4 / width)), width)
            model.requires_grad_(False)
            model.adapters = nn.ParameterList(torch.empty(words) for _ in range(adapters))
        self._allocate()
        self.trained = self.tensors
        self.tensors = [*self.trained, *(one.detach() for one in model.parameters() if not one.requires_grad)]
        self.state = {self._key: model, f"optim{rank}": self.optimizer}
        self._fill(blank=False)

    def declared(self) -> "FineTune":
        """The same tensors, with the model in a `FrozenBase`."""
        twin = copy.copy(self)
        twin.state = self.state | {self._key: FrozenBase(self.model)}
        return twin

    def change(self) -> None:
        self._flip(self.trained)
