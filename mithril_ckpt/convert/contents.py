"""What a step holds besides whole tensors, from its manifests alone. No torch."""

from collections.abc import Container, Iterable, Iterator
from functools import cached_property

from mithril_ckpt.convert.open_step import path_name
from mithril_ckpt.errors import warn
from mithril_ckpt.format.tree import ARRAYS, MAPPINGS, SEQUENCES, WRAPPERS, Path, children, tag_of
from mithril_ckpt.restore.planning.saved_items import Item, Items
from mithril_ckpt.restore.saved_state import SavedState, SavedTensor

_MARKED = ("per_rank", "rng")
_SHOWN = 8


class Contents:
    """The values under `prefix`. It leaves out the tensors that were not stored, with a warning."""

    def __init__(self, saved: SavedState, prefix: Path, *, quiet: bool = False) -> None:
        self._items, self._prefix = Items(saved, None), prefix
        self._tops = [top for key in prefix[:1] or self._items.all_keys() if (top := self._items.top(key))]
        self._unstored: dict[Path, None] = {}
        if any(saved.manifest(rank).unstored for rank in saved.representatives):
            self._unstored = dict.fromkeys(
                item.path for item in self._visit() if self._items.is_unstored(item)
            )
        if not quiet:
            warn_of(
                self._unstored, "are left out, since FrozenBase(store=False) kept only their fingerprints"
            )

    def leaves(self) -> list[Item]:
        """Whatever is neither a tensor nor a container. A sequence of JSON's scalars counts as one."""
        found = (item for item in self._nodes if is_under(item.path, self._prefix))
        return [item for item in found if tag_of(item.node) not in ARRAYS and not self._is_branch(item)]

    def classes(self) -> dict[Path, tuple[str, str]]:
        """The objects that are saved as their parts: each one's tag, and its class's or its codec's name."""
        named = (item for item in self._nodes if tag_of(item.node) in ("instance", "subclass", "codec"))
        return {item.path: (item.node[0], str(item.node[-1])) for item in named}

    @cached_property
    def split(self) -> dict[Path, None]:
        """The tensors whose shards were saved apart, so that what is under their path is one rank's share."""
        several = self._nodes if self._items.saved.world > 1 else []
        return dict.fromkeys(item.path for item in several if tag_of(item.node) == "shard")

    def whole_tensors(self, tensors: Iterable[SavedTensor]) -> list[SavedTensor]:
        left_out = self.split | self._unstored
        return [t for t in tensors if is_under(t.path, self._prefix) and not is_under_any(t.path, left_out)]

    def private(self) -> dict[Path, Path]:
        """The values that are per rank, or that differed between ranks.

        Each gives the path that a rank must take or leave as a whole. For an unmarked value that is the
        optimizer around it, or the largest part of the state that has no tensor in common between ranks.
        """
        return {path: whole for top in self._tops for path, whole in self._private(top, None)}

    def _inside(self, item: Item) -> list[Item]:
        tag = tag_of(item.node)
        if tag in WRAPPERS:
            return [self._items.inner(item)]
        members = self._items.members(item).values() if tag in MAPPINGS or tag in SEQUENCES else ()
        return [one for one in members if overlaps(one.path, self._prefix)]

    def _is_branch(self, item: Item) -> bool:
        tag = tag_of(item.node)
        if tag in SEQUENCES:
            return any(map(tag_of, children(item.node, item.path).values()))
        return tag in MAPPINGS or (tag in WRAPPERS and tag != "rng")

    @cached_property
    def _nodes(self) -> list[Item]:
        return [item for item in self._visit() if item.path not in self._unstored]

    def _visit(self) -> list[Item]:
        found, waiting = [], self._tops[::-1]
        while waiting:
            found.append(item := waiting.pop())
            if self._is_branch(item) and not self._items.is_unstored(item):
                waiting += reversed(self._inside(item))
        return found

    def _private(self, item: Item, owner: Item | None) -> Iterator[tuple[Path, Path]]:
        tag = tag_of(item.node)
        if tag in _MARKED:
            yield item.path, item.path
        elif tag == "shard":
            return
        elif item.rivals and self._items.dissenter(item) is not None:
            yield item.path, (owner or item).path
        else:
            if owner is None and item.rivals and (self._is_optimizer(item) or not self._has_common(item)):
                owner = item
            for member in self._inside(item):
                yield from self._private(member, owner)

    def _is_optimizer(self, item: Item) -> bool:
        return tag_of(item.node) in MAPPINGS and self._items.members(item).keys() >= {"state", "param_groups"}

    def _has_common(self, item: Item) -> bool:
        tag = tag_of(item.node)
        if tag in ARRAYS:
            return self._items.dissenter(item) is None
        return tag == "shard" or (tag not in _MARKED and any(map(self._has_common, self._inside(item))))


def is_under(path: Path, prefix: Path) -> bool:
    return path[: len(prefix)] == prefix


def overlaps(path: Path, other: Path) -> bool:
    return is_under(path, other) or is_under(other, path)


def is_under_any(path: Path, prefixes: Container[Path]) -> bool:
    return any(path[:depth] in prefixes for depth in range(1, len(path) + 1))


def warn_of(paths: Iterable[Path], what: str) -> None:
    if names := list(dict.fromkeys(repr(path_name(path)) for path in paths)):
        more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
        warn(f"{', '.join(names[:_SHOWN])}{more} {what}")
