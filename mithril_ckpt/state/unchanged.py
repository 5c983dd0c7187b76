"""Guesses which tensors stay the same, so that the layout puts them in shared parts.

A guess decides only what a step costs. A guessed tensor is still copied at every save, and the agent shares a
part between steps only if every byte is equal.

    A tensor                                                           Goes into a shared part
    is optimizer state, is stepped, or may be by an optimizer          never
      that is not in the state
    is a parameter that needs no gradient                              from the first save
    is any other large one, and the state's optimizers show what       from the first save
      they step
    is any other large one                                             once a sample of it is the same at two
                                                                       saves in a row of 1, 2, 4, 8, ...
    changed at once, or for the second time, while it was in a part    never again

After a restore, the saved step's choices take the place of the first guess, so its parts are used again.
"""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch

from mithril_ckpt.format.byte_runs import Crcs
from mithril_ckpt.format.tree import Path
from mithril_ckpt.state.found_tensors import FoundTensors
from mithril_ckpt.state.layout import BoxKey, Layout
from mithril_ckpt.state.walk import Walk

_LARGE_BYTES = 64 << 10
_SAMPLED_ELEMENTS = 64
_CHANGES_ALLOWED = 1


class _Review(NamedTuple):
    layout: Layout
    keys: list[BoxKey]  # Of its guessed boxes.
    crcs: Crcs  # Of their blocks.


class Unchanged:
    """Owns what the saves so far have shown of each path. It holds no tensor of the state.

    The training thread uses it, and so does the thread that publishes a snapshot, which ends before the next.
    """

    def __init__(self) -> None:
        self.is_due = False  # The guesses have to be made again, though the state has kept its form.
        self._saves = 0
        self._sampled_at = 0
        self._samples: dict[Path, bytes] = {}
        self._steady: set[Path] = set()
        self._restored = False
        self._changes: Counter[Path] = Counter()
        self._reviews = 0
        self._last: _Review | None = None
        self._seen: dict[BoxKey, int] = {}  # Each box's checksum.
        # Each tensor's dtype and shape, and the review that first saw it.
        self._forms: dict[Path, tuple[object, int]] = {}

    def count_save(self) -> None:
        self._saves += 1
        self.is_due |= self._saves.bit_count() == 1

    def follow(self, paths: Collection[Path]) -> None:
        """These were in the shared parts of a step that was restored."""
        if paths:
            self._steady, self._restored, self.is_due = set(paths), True, True

    def review(self, layout: Layout, image: memoryview, crcs: Crcs) -> None:
        """Note which of the guessed tensors differ in this image from the last."""
        boxes, block_bytes, last = layout.guessed, layout.geometry.block_bytes, self._last
        now = crcs[boxes.start // block_bytes : boxes.stop // block_bytes].copy()
        keys = last.keys if last and last.layout is layout else list(map(layout.key_of, boxes.stored))
        self._last, self._reviews, changed = _Review(layout, keys, now), self._reviews + 1, dict[Path, bool]()
        if last and (last.keys, len(last.crcs)) == (keys, len(now)):
            starts = boxes.start + np.flatnonzero(now != last.crcs) * block_bytes
            suspects = {at for start in starts.tolist() for at in boxes.touching(start, start + block_bytes)}
            seen = self._seen
        else:
            suspects, seen, self._seen = set(range(len(keys))), self._seen, {}
        for at in suspects:
            key, shape = keys[at], layout.entries[boxes.stored[at].tensor].shape
            look, form = boxes.checksum(at, image), (key.dtype, shape)
            last_form, since = self._forms.setdefault(key.path, (form, self._reviews))
            if form != last_form or seen.get(key, look) != look:
                changed[key.path] = since == self._reviews - 1
            self._seen[key], self._forms[key.path] = look, (form, since)
        for path, at_once in changed.items():
            self._changes[path] += 1 + at_once
            self.is_due |= self._changes[path] > _CHANGES_ALLOWED

    def guess(self, walk: Walk, found: FoundTensors) -> frozenset[int]:
        """The indexes of the tensors."""
        sampling = self._saves.bit_count() == 1 and self._sampled_at < self._saves
        shows_steps, declared, chosen = walk.shows_what_is_stepped(), set(walk.declared), []
        samples: dict[Path, bytes] = {}
        for index, (live, (path, scope)) in enumerate(zip(found.live, found.origins, strict=True)):
            if scope.optimizer_state or scope.payload or index in declared:
                continue
            if live.requires_grad and (not shows_steps or id(live) in walk.owned):
                continue
            is_frozen = isinstance(live, torch.nn.Parameter) and not live.requires_grad
            if self._changes[path] > _CHANGES_ALLOWED or not (is_frozen or _is_large(found.local[index])):
                continue
            if path in self._steady or ((is_frozen or shows_steps) and not self._restored):
                chosen.append(index)
            elif sampling:
                samples[path] = _sample(found.local[index])
                if self._samples.get(path) == samples[path]:
                    self._steady.add(path)
                    chosen.append(index)
        if sampling:
            self._samples, self._sampled_at = samples, self._saves
        self.is_due = False
        return frozenset(chosen)


def _is_large(tensor: torch.Tensor) -> bool:
    return tensor.nbytes >= _LARGE_BYTES


def _sample(tensor: torch.Tensor) -> bytes:
    """Some bytes from all over its memory, and the last."""
    if not tensor.numel():
        return b""
    size, last = (
        tensor.element_size(),
        sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True)),
    )
    first, count = int(tensor.storage_offset()), min(_SAMPLED_ELEMENTS, last + 1)
    memory, stride = torch.empty(0, dtype=torch.uint8, device=tensor.device), last // max(1, count - 1) * size
    spread = memory.clone().set_(tensor.untyped_storage(), first * size, (count, size), (stride, 1))
    end = memory.set_(tensor.untyped_storage(), (first + last) * size, (1, size), (0, 1))
    return torch.cat((spread, end)).cpu().numpy().tobytes()
