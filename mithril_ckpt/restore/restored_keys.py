"""What a Checkpointer remembers between restores, so that a state is never a mix of steps unnoticed."""

from collections.abc import Mapping
from typing import Any

from mithril_ckpt.errors import InvalidArgument, warn
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.restore.planning.live_values import holds, is_data


class RestoredKeys:
    """A state may be restored in several calls. They form a round until a key comes again, or a save."""

    def __init__(self) -> None:
        self._snapshot: SnapshotId | None = None
        self._was_newest = False
        self._keys: set[object] = set()
        self.has_failed = False
        self._mixed: dict[Any, Any] = {}  # The objects that a failed restore may have written to.

    def begun(self, state: object) -> SnapshotId | None:
        """The snapshot that counts as the newest for these keys, because the round's first call took it."""
        return self._round_of(state) if self._was_newest else None

    def restored(self, state: Mapping[Any, Any], snapshot: SnapshotId, *, newest: bool) -> None:
        before = self._round_of(state)
        if newest and before and before != snapshot:
            warn(
                f"restored {snapshot}, though the last call read other keys from {before}. Is step= missing?"
            )
        same = before == snapshot
        self._keys = {*state, *(self._keys if same else ())}
        self._snapshot, self._was_newest = snapshot, self._was_newest if same else newest
        self.has_failed = False
        self._mixed = {key: value for key, value in self._mixed.items() if key not in state}

    def failed_midway(self, state: Mapping[Any, Any]) -> None:
        self.has_failed = True
        self._mixed |= {key: value for key, value in state.items() if holds(value, is_data)}

    def saving(self, state: object) -> None:
        """Raises if the state may hold a failed restore's bytes."""
        given = state if isinstance(state, Mapping) else {}
        mixed = [key for key, value in self._mixed.items() if given.get(key) is value]
        if self.has_failed or mixed:
            cure = f"Restore {mixed} again" if mixed else "Restore again"
            raise InvalidArgument(f"a restore failed midway, so the state is mixed. {cure} first.")
        self._snapshot = None

    def _round_of(self, state: object) -> SnapshotId | None:
        goes_on = isinstance(state, Mapping) and self._keys and self._keys.isdisjoint(state)
        return self._snapshot if goes_on else None
