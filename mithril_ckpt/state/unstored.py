"""Decides which tensors `FrozenBase(store=False)` may leave out: only those that a restarted script can load.

    A declared tensor                                                Is stored after all, because
    needed a gradient at an earlier save, or has optimizer state     training has changed it
    is under a key that was restored, from no fingerprint of it      its values may be the checkpoint's alone

The second rule carries the first across restarts.
"""

from collections.abc import Collection

from mithril_ckpt.errors import warn
from mithril_ckpt.format.tree import Part, Path, show
from mithril_ckpt.state.found_tensors import FoundTensors
from mithril_ckpt.state.optimizers import with_state
from mithril_ckpt.state.walk import Walk


class Unstored:
    """Owns the paths whose values only a checkpoint has. It belongs to the training thread."""

    def __init__(self) -> None:
        self._needed: set[Path] = set()
        self._told: set[Path] = set()
        self._restored: dict[Part, Collection[Path]] = {}  # By top-level key, what had a fingerprint.

    @property
    def is_due(self) -> bool:
        """The choice has to be made again, though the same tensors are declared."""
        return bool(self._restored)

    def note_restore(self, keys: Collection[Part], fingerprinted: Collection[Path]) -> None:
        self._restored |= dict.fromkeys(keys, fingerprinted)

    def choose(self, walk: Walk, found: FoundTensors) -> list[int]:
        """Of `walk.unstored`. Call it whenever a tensor may have been frozen or unfrozen."""
        stepped = with_state(walk.optimizers)
        needed, declared = set[Path](), set(walk.unstored)
        for index, (live, (path, _)) in enumerate(zip(found.live, found.origins, strict=True)):
            if path[0] in self._restored:
                was_needed = path not in self._restored[path[0]]
            else:
                was_needed = path in self._needed
            trains = id(live) in stepped if index in declared else live.requires_grad
            if (was_needed or trains) and live.numel():
                needed.add(path)
        self._needed, self._restored = needed, {}
        stored = {index: path for index in walk.unstored if (path := found.origins[index][0]) in needed}
        told, self._told = self._told, set(stored.values())
        if new := [path for path in stored.values() if path not in told]:
            what = show(new[0]) + (f" and {len(new) - 1} more are" if new[1:] else " is")
            warn(
                f"{what} stored once in spite of store=False, since training or a restore has set values "
                "there that a restarted script would not have. To leave out a base that the script does "
                "load, start a new run with mc.load_into."
            )
        return [index for index in walk.unstored if index not in stored]
