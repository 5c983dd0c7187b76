"""Which rank's saved value a path stands for.

At the same world size it is the source rank's. After a resize it is the lowest rank's, and the other
ranks' values for that path travel with it as rivals, which have to agree with it (guarantee 9).
"""

from collections.abc import Sequence

from msgspec import Struct

from mithril_ckpt.format import tree
from mithril_ckpt.format.tree import WRAPPERS, Node, Part, Path, children, inner, malformed, tag_of
from mithril_ckpt.restore.saved_state import SavedState

_CONTAINERS = tree.MAPPINGS | tree.SEQUENCES


class Item(Struct, gc=False):
    """One rank's saved value at a path."""

    rank: int
    node: Node
    path: Path
    rivals: Sequence[tuple[int, Node]] = ()
    # Inside `Merged`: for this many more levels, members are pooled over the ranks instead of compared.
    pooled: int = 0
    staged: bool = False  # Anywhere inside `Merged`.


class Items:
    """Finds the saved values by path, for one plan. `source_rank` is None after a resize."""

    def __init__(self, saved: SavedState, source_rank: int | None) -> None:
        self.saved, self.source_rank = saved, source_rank
        self._children: dict[int, dict[Part, Node]] = {}

    def all_keys(self) -> list[Part]:
        ranks = self.saved.representatives
        return list(dict.fromkeys(key for rank in ranks for key in self.saved.manifest(rank).top))

    def lacks_bytes(self, item: Item) -> bool:
        """Whether it is, or holds, a tensor of which only a fingerprint was stored."""
        return item.path in self.saved.manifest(item.rank).unstored

    def is_unstored(self, item: Item) -> bool:
        """Whether it is such a tensor, or a tensor subclass made of them."""
        return self.lacks_bytes(item) and tag_of(item.node) in ("tensor", "subclass", "shard")

    def top(self, key: Part) -> Item | None:
        if self.source_rank is not None:
            return self.locate(self.source_rank, (key,))
        first = self.locate(0, (key,))
        if first is not None and (self.saved.world == 1 or self._needs_no_rivals(first)):
            return first
        found: dict[int, tuple[int, Node]] = {}
        for rank in self.saved.representatives:
            manifest = self.saved.manifest(rank)
            if key in manifest.top:
                found.setdefault(manifest.outline_of.get(key, ~rank), (rank, manifest.top[key]))
        if not found:
            return None
        (rank, node), *rivals = found.values()
        return Item(rank, node, (key,), rivals)

    def _needs_no_rivals(self, item: Item) -> bool:
        """True of most models, so fine-tuning reads few manifests even if all ranks' loaders differ."""
        tag = tag_of(item.node)
        if tag not in tree.MAPPINGS:
            return tag in ("replicated", "per_rank", "rng")
        shared = False
        for member in self.members(item).values():
            if member.node != tree.TENSOR:
                return False
            entry = self.saved.entry(item.rank, member.path)
            spread = self.saved.spread(item.rank, entry)
            if spread is not None and spread.size == self.saved.world:
                shared = True
            elif entry.role != "buffer":
                return False
        return shared

    def locate(self, rank: int, path: Path) -> Item | None:
        top = self.saved.manifest(rank).top
        if path[0] not in top:
            return None
        node = top[path[0]]
        for depth in range(1, len(path)):
            while tag_of(node) in WRAPPERS:
                node = inner(node, path[:depth])
            if tag_of(node) not in _CONTAINERS:
                return None
            if id(node) not in self._children:
                self._children[id(node)] = children(node, path[:depth])
            if path[depth] not in self._children[id(node)]:
                return None
            node = self._children[id(node)][path[depth]]
        return Item(rank, node, path)

    def located(self, rank: int, path: Path, tag: str) -> Item | None:
        """The node with this tag among the wrappers at a path."""
        item = self.locate(rank, path)
        while item is not None and tag_of(item.node) != tag:
            item = self.inner(item) if tag_of(item.node) in WRAPPERS else None
        return item

    def widened(self, item: Item) -> Item:
        """A `merged` item with the other ranks' stages too, for when the model is split in a new way."""
        others = (self.located(rank, item.path, "merged") for rank in self.saved.representatives)
        return Item(item.rank, item.node, item.path, [(other.rank, other.node) for other in others if other])

    def inner(self, item: Item) -> Item:
        tag, node = item.node[0], inner(item.node, item.path)
        rivals = [(rank, inner(rival, item.path)) for rank, rival in item.rivals if tag_of(rival) == tag]
        if tag in ("per_rank", "rng", "replicated"):
            rivals = []
        pooled = item.pooled if tag != "merged" else 2 if tag_of(node) == "optimizer" else 1
        return Item(item.rank, node, item.path, rivals, pooled, item.staged or tag == "merged")

    def members(self, item: Item) -> dict[Part, Item]:
        rank, path, tag = item.rank, item.path, tag_of(item.node)
        if tag not in _CONTAINERS:
            raise malformed(path, "a container is due")
        pooled = max(0, item.pooled - 1)
        members = {
            part: Item(rank, node, (*path, part), (), pooled, item.staged)
            for part, node in children(item.node, path).items()
        }
        for other, rival in item.rivals:
            if tag_of(rival) != tag:
                continue
            for part, node in children(rival, path).items():
                if item.pooled and tag in tree.SEQUENCES:
                    if all(member.node != node for member in members.values()):
                        members[len(members)] = Item(other, node, (*path, part))
                elif part in members:
                    members[part].rivals = [*members[part].rivals, (other, node)]
                elif item.pooled:
                    members[part] = Item(other, node, (*path, part), (), pooled, item.staged)
        return members

    def dissenter(self, item: Item) -> int | None:
        """A rank whose value differs from this one, leaving members to their own turn."""
        return next((rank for rank, node in item.rivals if not self._agree(item, rank, node)), None)

    def _agree(self, item: Item, rank: int, node: Node) -> bool:
        tag, path = tag_of(item.node), item.path
        if tag != tag_of(node):
            return False
        if tag in _CONTAINERS:
            return bool(item.pooled) or children(item.node, path).keys() == children(node, path).keys()
        if tag in WRAPPERS:
            return True
        if tag not in tree.ARRAYS and not (tag in tree.PAYLOADS and item.node[-1] is None):
            return bool(tree.to_agree_on(item.node) == tree.to_agree_on(node))
        return item.node == node and self._identity(item.rank, path) == self._identity(rank, path)

    def _identity(self, rank: int, path: Path) -> object:
        entry, manifest = self.saved.entry(rank, path), self.saved.manifest(rank)
        if entry.role == "buffer":
            return None
        if entry.shards:
            return entry.dtype, entry.shape
        content = manifest.contents[manifest.index[path]] if manifest.contents else rank
        return entry.dtype, entry.shape, self.saved.spread(rank, entry) or content
