"""From a live state to what a snapshot copies, and later to its manifest."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from mithril_ckpt._native import crc32c
from mithril_ckpt.errors import UnsupportedState, warn
from mithril_ckpt.format.manifest import encode_manifest
from mithril_ckpt.format.models import ModelDescription
from mithril_ckpt.format.pieces import MAX_MANIFEST_BYTES
from mithril_ckpt.format.tree import MAPPINGS, Node, digest, part_of, show, tag_of, to_agree_on
from mithril_ckpt.state import classes
from mithril_ckpt.state.declared import DeclaredTensors
from mithril_ckpt.state.found_tensors import FoundTensors
from mithril_ckpt.state.health import HealthCheck
from mithril_ckpt.state.layout import BoxKey, Layout, Sharing
from mithril_ckpt.state.meshes import Meshes
from mithril_ckpt.state.place import Place
from mithril_ckpt.state.unchanged import Unchanged
from mithril_ckpt.state.unstored import Unstored
from mithril_ckpt.state.walk import Hidden, Walk

_version = attrgetter("_version")


def _in_full(node: Node) -> bytes:
    return msgspec.json.encode(node, enc_hook=attrgetter("node"))


def _in_outline(node: Node) -> bytes:
    return msgspec.json.encode(node, enc_hook=lambda hidden: None)


def _unordered(node: Node) -> Node:
    """Equal dicts are equal in any order, so ranks must not be told apart by it."""
    if type(node) is not list:
        return None if isinstance(node, Hidden) else node
    if tag_of(node) in MAPPINGS and len(node) > 2 and type(node[1]) is list and type(node[2]) is list:
        pairs = zip(map(_in_outline, node[1]), map(_unordered, node[2]), strict=False)
        return sorted(pairs, key=lambda pair: pair[0])
    return list(map(_unordered, to_agree_on(node)))


class Described(NamedTuple):
    manifest: bytes
    outline: int
    balance: int
    not_finite: str = ""  # The path of the first trained tensor that has NaN or infinity in this image.


class Taken(Protocol):
    """What is known of the declared tensors, by box, without a look at the image."""

    sums: dict[BoxKey, int]  # Their CRC32C.
    fingerprints: dict[BoxKey, str]


class Capture:
    """A state at one moment: its plain values are frozen, and its tensors wait to be copied.

    `eager` and `unchanged` must be copied before training goes on, `deferred` before an optimizer steps.
    Together they fill `slot_bytes` of the image, and `declared` is the rest.
    """

    def __init__(
        self,
        walk: Walk,
        found: FoundTensors,
        layout: Layout,
        place: Place,
        guesses: Unchanged | None,
        health: HealthCheck,
        first_settings: object,
    ) -> None:
        self._first_settings = first_settings
        self._tree, self._replicated, self._layout, self._place = walk.tree, walk.replicated, layout, place
        self.geometry, self.devices, self.shared_bytes = layout.geometry, layout.devices, layout.shared_bytes
        self.optimizers, self.classes = walk.optimizers, walk.classes
        self.modules, self.parameter_names = walk.modules, walk.parameter_names
        self.models: list[ModelDescription] = []  # For the manifest. Whoever saves it may set them.
        self.parts, self.slot_bytes, self.nbytes = layout.parts, layout.slot_bytes, layout.nbytes
        local, scan = layout.sources(found)
        self.eager, self.deferred = layout.eager.batch(local, scan), layout.deferred.batch(local, scan)
        self.unchanged = layout.unchanged.batch(local, scan) if layout.unchanged.indices else None
        self._health, self._flags = health, health.attach((self.eager, self.deferred, self.unchanged))
        self.declared = DeclaredTensors(found, layout, local) if layout.promised.indices else None
        self.is_format_2 = bool(layout.parts) or layout.has_fingerprints
        self.has_shards, self._guesses = layout.has_shards, guesses
        self._guarded = list(map(found.local.__getitem__, layout.deferred.indices))
        if found.live is not found.local:  # A DTensor and its local tensor count their writes apart.
            self._guarded += map(found.live.__getitem__, layout.deferred.indices)
        self._versions = list(map(_version, self._guarded))

    def changed(self) -> str | None:
        """The path of a deferred tensor that was written since the capture, as far as torch can tell."""
        versions = list(map(_version, self._guarded))
        if versions == self._versions:
            return None
        at = next(at for at, version in enumerate(versions) if version != self._versions[at])
        indices = self._layout.deferred.indices
        return show(self._layout.entries[indices[at % len(indices)]].path)

    def describe(self, image: memoryview, crcs: NDArray[np.uint32], base: Taken | None = None) -> Described:
        """Touches nothing live, so any thread may call it once the batches have landed in `image`."""
        layout, place = self._layout, self._place
        declared = base.sums if base else {}
        if base:
            layout.note_fingerprints(base.fingerprints)
        if self._guesses and layout.guessed.indices:
            self._guesses.review(layout, image, crcs)
        outlines, contents, balance = [], [], layout.balance
        if place.world > 1:
            contents = [0] * len(layout.listed)
            for key, node in zip(self._tree[1], self._tree[2], strict=True):
                form, unmarked = layout.outlines.get(part_of(key), (0, []))
                for index in unmarked:
                    entry = layout.entries[index]
                    if entry.alias is not None:
                        contents[index] = contents[entry.alias]
                    for one in entry.fingerprints or ():
                        contents[index] = declared[BoxKey(entry.path, entry.dtype, one.offset, one.shape)]
                    for box in entry.boxes:
                        if declared and box.position >= self.slot_bytes:
                            contents[index] = declared[BoxKey(entry.path, entry.dtype, box.offset, box.shape)]
                        else:
                            contents[index] = crc32c(image[box.position : box.position + entry.nbytes])
                sums = [contents[index] for index in unmarked]
                outlines.append(digest(_in_outline([key, node, form, sums])))
            weight = 1 if place.rank else 1 - place.world  # So that equal values cancel over the ranks.
            for path, node in self._replicated:
                balance += weight * digest(_in_outline([path, _unordered(node)]))
        checksums = crcs[: self.nbytes // self.geometry.block_bytes].astype("<u4").tobytes()
        values = _in_full(self._tree)
        manifest = encode_manifest(
            self.geometry,
            checksums,
            layout.spreads,
            layout.entries_json,
            values,
            outlines,
            contents,
            self.parts,
            has_fingerprints=layout.has_fingerprints,
            has_shards=layout.has_shards,
            first_settings=self._first_settings,
            models=self.models,
        )
        if len(manifest) > MAX_MANIFEST_BYTES:
            raise UnsupportedState(
                f"the state's plain values take {len(values)} bytes, too many for a manifest; "
                "keep bulk data in tensors or arrays"
            )
        outline = digest(msgspec.json.encode(sorted(outlines)))
        return Described(manifest, outline, balance % (1 << 63), self._health.first_fault(self._flags, image))


class Capturer:
    """Captures one rank's state, on the training thread. It runs no collective and changes nothing.

    It owns what one save leaves for the next: the layout, its health check and the walk's memos. None
    holds a tensor. Without `guesses`, its images have no shared parts and hold every tensor.
    """

    def __init__(
        self, place: Place, overlap: bool, guesses: Unchanged | None = None, unstored: Unstored | None = None
    ) -> None:
        self.place, self.overlap, self._guesses = place, overlap, guesses
        self._unstored = unstored or Unstored()
        self._declared: tuple[list[int], list[int]] = [], []  # By the walk that the layout was made for.
        self.first_settings: object = None  # For each manifest. It is replaced, and never changed in place.
        self._meshes = Meshes(place)
        self._memos: dict[Any, Any] = {}
        self._layout: Layout | None = None
        self._health: HealthCheck | None = None
        self._began_finite: dict[BoxKey, bool] = {}
        self._expected: set[type] | None = None
        self._expected_keys: set[Any] = set()  # The others are not restored, so they need no class.

    def expect(self, fresh: object) -> None:
        """Notes the classes that a restarted script will have at hand, so that a save can warn of others."""
        self._expected = {*(self._expected or ()), *classes.reachable(fresh)}
        self._expected_keys.update(fresh if isinstance(fresh, Mapping) else ())

    def capture(self, state: Mapping[Any, Any]) -> Capture:
        try:
            return self._capture(state)
        except UnsupportedState:
            if not self._memos:
                raise
        # A remembered run of tensors is not looked into, and one of them may have become sparse.
        self._memos = {}
        return self._capture(state)

    def _capture(self, state: Mapping[Any, Any]) -> Capture:
        walk = Walk(state, self.place.joined, self._memos, len(self.place.ranks))
        found = FoundTensors(walk, find_owned=self.overlap or self.place.joined)
        layout = self._layout if self._layout and self._layout.forms.matches(found) else None
        sharing, guesses = layout.sharing if layout else Sharing(), self._guesses
        declared = (walk.declared, walk.unstored)
        if guesses and (not layout or guesses.is_due or self._unstored.is_due or declared != self._declared):
            self._layout = None  # If what follows raises, the last one's sharing must not stand.
            if not layout:
                found.check()
            sharing = Sharing(guesses.guess(walk, found), walk.declared, self._unstored.choose(walk, found))
        if not layout or layout.sharing != sharing:
            layout = Layout(found, self.place, self.overlap, self._meshes, sharing)
        self._layout, self._memos, self._declared = layout, walk.memos, declared
        if not (self._health and self._health.fits(walk, layout)):
            self._health = HealthCheck(walk, layout, self._began_finite)
        if self._expected is not None:
            for kind in walk.classes.keys() - self._expected:
                self._expected.add(kind)
                if (path := walk.classes[kind])[0] in self._expected_keys and not classes.is_listed(kind):
                    warn(
                        f"{show(path)} holds a {kind.__name__}, which the state did not lead to at restore. "
                        f"For a restart to find that class, {classes.cure_for(kind.__name__)}."
                    )
        return Capture(walk, found, layout, self.place, guesses, self._health, self.first_settings)
