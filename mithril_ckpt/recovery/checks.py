"""This rank's side of rules/ballots.py: what it says with its votes, and telling the user what was found."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

from msgspec.structs import replace

from mithril_ckpt.checkpointer import Checkpointer, reporter_of, world_of
from mithril_ckpt.errors import warn
from mithril_ckpt.format.tree import digest
from mithril_ckpt.recovery import private_state
from mithril_ckpt.recovery.checksums import shared_checksum
from mithril_ckpt.recovery.log_records import report
from mithril_ckpt.recovery.private_state import State
from mithril_ckpt.recovery.rules import ballots
from mithril_ckpt.recovery.rules.ballots import Ballot
from mithril_ckpt.recovery.rules.membership import Finding, View, node_of
from mithril_ckpt.recovery.rules.progress import RankId
from mithril_ckpt.recovery.trained import trained_in
from mithril_ckpt.state.optimizers import parameters_in


class Checks:
    """Owns the times of this rank's last steps. It belongs to the training thread."""

    def __init__(self, ckpt: Checkpointer, state: State, me: RankId) -> None:
        self._ckpt, self._state, self._me = ckpt, state, me
        self._began_s, self._busy_s = 0.0, list[float]()
        self._lost_s: dict[tuple[str, int], float] = {}  # By straggler, and the step at which it began.
        self.stopping = False  # As of the last round that this rank voted in.

    def with_checksum(self, replica: int) -> Ballot:
        """The rank goes into it, or a replica's sum would hide two shards that have changed places."""
        trained = trained_in(self._state)
        shared = set(map(id, trained.shared))
        optimizers = [one for one in trained.optimizers if shared & set(map(id, parameters_in([one])))]
        settings = digest(b"".join(private_state.capture(dict(enumerate(optimizers))).values()))
        checksum = digest(f"{self._me[1]} {shared_checksum(self._state)}".encode())
        return Ballot(replica, checksum=checksum, settings=settings)

    def begin_step(self) -> None:
        self._began_s = time.perf_counter()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """For time in a step that goes to waiting for other replicas."""
        since_s = time.perf_counter()
        try:
            yield
        finally:
            self._began_s += time.perf_counter() - since_s

    def end_step(self) -> None:
        self._busy_s = [*self._busy_s[1 - ballots.WINDOW_STEPS :], time.perf_counter() - self._began_s]

    def for_commit(self, ballot: Ballot, step: int, *, finite: bool) -> Ballot:
        ends_window = step % ballots.WINDOW_STEPS == 0 and len(self._busy_s) > ballots.WINDOW_STEPS // 2
        busy_s = round(median(self._busy_s), 6) if ends_window else None
        stop = world_of(self._ckpt).preemption.signals > 0
        return replace(ballot, finite=finite, busy_s=busy_s, stop=stop)

    def hear(self, view: View, generation: int, round: int) -> None:
        """Call with the view that ended a round which this rank voted in."""
        self.stopping = view.stopping
        for finding in view.findings if view.found_in == (generation, round) else ():
            if finding.kind != "drifting":
                if self._me == (view.first_donor, 0):
                    self._tell(finding)
            elif finding.name == self._me[0]:
                warn(
                    f"After step {finding.step} this replica's parameters differ from replica "
                    f"{min(view.donors, default=0)}'s, so checkpoints hold a mix, and a flipped bit will go "
                    "unnoticed. Update them alike: no schedule that follows a local loss, and no write "
                    "outside the optimizer."
                )

    def _tell(self, finding: Finding) -> None:
        step, replica, node = finding.step, finding.replica, node_of(finding.name)
        who = f"Replica {replica} (node {node})"
        fields: dict[str, Any] = {"replica": replica, "node": node, "step": step}
        if finding.kind == "non-finite":
            message = f"{who} had NaN or infinity in its gradients at step {step}, but not when it took the "
            report("non-finite", f"{message}step again. Check its hardware.", **fields)
        elif finding.kind == "straggler":
            self._tell_of_straggler(finding, who, fields)
        else:
            cure = "It reads theirs" if finding.kind == "healing" else "It is fenced"
            message = (
                f"{who} has other parameters or optimizer state than the rest after step {step}. {cure}."
            )
            if step > finding.since + 1:
                message += (
                    f" They were last equal after step {finding.since}, and its gradients since then are in "
                    "every replica; `mithril rollback` goes back."
                )
            report("diverged", message, since=finding.since, **fields)
            if finding.kind == "healing":
                self._ckpt.log_fault(replica, f"had other shared state than the rest after step {step}")

    def _tell_of_straggler(self, finding: Finding, who: str, fields: dict[str, Any]) -> None:
        reporter_of(self._ckpt).straggled(finding.replica, fields["node"], finding.factor, finding.lost_s)
        key = finding.name, finding.since
        lost_s = self._lost_s[key] = self._lost_s.pop(key, 0.0) + finding.lost_s
        self._lost_s = dict(list(self._lost_s.items())[-16:])
        if ((finding.step - finding.since) // ballots.WINDOW_STEPS).bit_count() == 1:
            message = (
                f"{who} takes {finding.factor:.1f} times as long for a step as the others, which has cost "
                f"{lost_s:.1f} s since step {finding.since}."
            )
            report("straggler", message, factor=finding.factor, seconds=lost_s, **fields)
