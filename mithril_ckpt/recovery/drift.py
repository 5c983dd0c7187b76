"""Notices replicas whose parameters have come apart, though a snapshot takes its share from each."""

import zlib
from collections.abc import Sequence

import torch

from mithril_ckpt.errors import warn
from mithril_ckpt.recovery.monitor import Monitor
from mithril_ckpt.recovery.rules.membership import View
from mithril_ckpt.recovery.rules.progress import RankId
from mithril_ckpt.state.tensors import local_tensor

_EVERY = 128
_TENSORS, _BYTES = 16, 1024


class DriftCheck:
    """Compares a sample with the first replica's, early and then now and again. It never waits for it."""

    def __init__(self, monitor: Monitor, me: RankId) -> None:
        self._monitor, self._me = monitor, me
        self._sampled: tuple[int, bytes] | None = None
        self._warned = False

    def after(self, step: int, view: View, parameters: Sequence[torch.Tensor]) -> None:
        """Call once `step` has been applied. Its vote came after every replica's last sample."""
        sampled, self._sampled, first = self._sampled, None, view.seats[0]
        if sampled and not self._warned and first.name != self._me[0]:
            theirs = self._monitor.call(lambda b: b.withdraw((first.name, self._me[1]), "sample", sampled[0]))
            if theirs not in (None, sampled[1]):
                self._warned = True
                warn(
                    f"After step {sampled[0]} this replica's parameters differ from replica "
                    f"{first.replica}'s, so checkpoints hold a mix. Update them alike: no schedule that "
                    "follows a local loss, and no write outside the optimizer."
                )
        if step % _EVERY == 0 or step.bit_count() == 1:
            sample = _sample(parameters)
            self._sampled = step, sample
            self._monitor.post(lambda keys: keys.deposit(self._me, "sample", step, sample))


def _sample(parameters: Sequence[torch.Tensor]) -> bytes:
    crc, trained = 0, [parameter for parameter in parameters if parameter.requires_grad]
    # Beside a frozen base, a sample of all may have none of the few that can drift.
    kinds = [parameters, trained] if len(trained) < len(parameters) else [parameters]
    for parameter in (one for kind in kinds for one in kind[:: len(kind) // _TENSORS + 1]):
        local = local_tensor(parameter, ()).detach()
        if local.numel() and local.is_contiguous():
            raw = local.view(-1).view(torch.uint8)
            # An odd stride meets every byte of an element in turn, the low ones too.
            crc = zlib.crc32(raw[:: len(raw) // _BYTES | 1].cpu().numpy().tobytes(), crc)
    return crc.to_bytes(4)
