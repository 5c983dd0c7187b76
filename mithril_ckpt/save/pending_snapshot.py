"""One snapshot between the start of its copy and the moment that the agent has it."""

import threading
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from mithril_ckpt._native import crc32c
from mithril_ckpt.format.pieces import Receipt
from mithril_ckpt.save import version_counters
from mithril_ckpt.save.agent_session import AgentSession, Tracked
from mithril_ckpt.save.frozen_base import Base
from mithril_ckpt.save.interrupts import uninterrupted
from mithril_ckpt.snapshot.copier import Copier, Copy
from mithril_ckpt.state.capture import Capture
from mithril_ckpt.threads import background
from mithril_ckpt.wire.messages import HeldPiece, SnapshotStatus

_LONGEST_KEY = 300  # In a receipt.


class PendingSnapshot:
    """Owns the running copy. The training thread, a handle's or a background one may finish it; one does."""

    def __init__(
        self,
        session: AgentSession,
        copier: Copier,
        capture: Capture,
        slot: int,
        base: Base | None,
        status: SnapshotStatus,
        sign: Callable[..., Receipt],
    ) -> None:
        """Copies what cannot wait and starts on the rest. `sign` completes a receipt."""
        self._session, self._slot, self._sign, self._base = session, slot, sign, base
        geometry, memory = capture.geometry, session.regions[slot].view
        crcs = np.empty(capture.nbytes // geometry.block_bytes, np.uint32)
        if base and base.region:
            declared = crcs[capture.slot_bytes // geometry.block_bytes :]
            declared[:] = base.crcs[: len(declared)]
        at_once = filter(None, (capture.eager, capture.unchanged))
        copies = [copier.start(one, memory, geometry.block_bytes, crcs, background=False) for one in at_once]
        self.overlaps = len(capture.deferred.tensors) > 0
        if self.overlaps:
            copies.append(copier.start(capture.deferred, memory, geometry.block_bytes, crcs, background=True))
        self.on_device = copies[-1].on_device
        # Dropped once published, so that a handle that is kept holds no tensor and no slot.
        self._work: tuple[Capture, list[Copy], memoryview, np.ndarray] | None = capture, copies, memory, crcs
        self._torn: str | None = None  # None until checked.
        self._saver, self._quiet = threading.get_ident(), False
        self._checking, self._publishing = threading.Lock(), threading.Lock()
        self.tracked: Tracked = session.track(status)

    def guard(self) -> None:
        """Before an optimizer steps: keep its writes out of the copy, and publish in the background."""
        with uninterrupted():
            if self._check():
                background("mithril publish", self._publish)

    def before_capture(self) -> None:
        """A graph is capturing an optimizer's step, and its replays will run no hook."""
        if work := self._work:
            work[1][-1].drain()

    def poll(self) -> None:
        """Like `guard`, if that would not have to wait."""
        if (work := self._work) and work[1][-1].done():
            self.guard()

    def hand_over(self) -> None:
        """Return once the agent has been handed the snapshot."""
        with uninterrupted():
            self._check()
            self._publish()

    def note_quiet(self) -> None:
        """On the training thread after the copy has ended, no write can tear it unseen. Takes no lock."""
        if (work := self._work) and not self.on_device and threading.get_ident() == self._saver:
            self._quiet = work[1][-1].done()

    def hand_over_from_elsewhere(self, timeout_s: float) -> None:
        """`hand_over`, for a thread that cannot see what the training one does. Others wait `timeout_s`."""
        if (work := self._work) is None:
            return
        capture, copies, _, _ = work
        with suppress(Exception):  # `_publish` meets it again.
            copies[-1].wait()
        on_host = any(tensor.is_cpu and tensor.numel() > 1 for tensor in capture.deferred.tensors)
        limit_s = min(version_counters.LONGEST_WRITE_S, timeout_s / 2) if on_host else 0.0
        version_counters.await_quiet(
            lambda: self._quiet or self._torn is not None, max(limit_s, version_counters.QUEUEING_S)
        )
        self._check(copied=True)
        self._publish()

    def _check(self, *, copied: bool = False) -> bool:
        """True the first time. No write may be half done that began before the copy ended."""
        with self._checking:
            if self._work is None:
                return False
            capture, copies, _, _ = self._work
            try:
                if not copied:
                    copies[-1].guard()  # Every time: the next optimizer may be on another stream.
                changed = capture.changed() if self.overlaps and self._torn is None else None
                torn = changed and (
                    f"{changed} was changed in place while overlap=True was copying it. Call "
                    "handle.wait_copied() before any write other than the optimizer's step"
                )
            except Exception as error:
                torn = f"its copy failed: {error}"
            first, self._torn = self._torn is None, self._torn or torn or ""
            return first

    def _publish(self) -> None:
        with self._publishing:
            if self._work is None:
                return
            capture, copies, memory, crcs = self._work
            held, failure, base = None, self._torn or "", self._base
            region = base.region if base else None
            try:
                # Now: later the trainer may be capturing, which torch's wait would break.
                for copy in copies:
                    copy.wait_for_sources()
                for copy in reversed(copies):
                    copy.wait()
                if not failure:
                    manifest, outline, balance, not_finite = capture.describe(
                        memory[: capture.slot_bytes], crcs, base
                    )
                    receipt = self._sign(
                        geometry=capture.geometry,
                        manifest_bytes=len(manifest),
                        manifest_crc=crc32c(manifest),
                        outline=outline,
                        balance=balance,
                        parts=capture.parts,
                        not_finite=not_finite[:_LONGEST_KEY],
                    )
                    held = HeldPiece(receipt, manifest, self._slot, region.id if region else None)
            except Exception as error:
                failure = f"its copy failed: {error}"
            with self._checking:
                self._work = self._base = None
            self._session.fill(self.tracked, held, failure, region if held else None)
