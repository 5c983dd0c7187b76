"""Pairs each live value with what was saved at its path, and hands both to the planner for their kind."""

from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.format import tree
from mithril_ckpt.format.tree import MAPPINGS, SEQUENCES, TENSOR, label, malformed, show, tag_of
from mithril_ckpt.restore.planning.containers import plan_instance, plan_mapping, plan_sequence
from mithril_ckpt.restore.planning.live_values import holds, is_data, is_in_use, is_owner
from mithril_ckpt.restore.planning.objects import plan_owner
from mithril_ckpt.restore.planning.optimizers import in_torch_form
from mithril_ckpt.restore.planning.plain_values import plan_plain
from mithril_ckpt.restore.planning.planned import ABSENT, HINT, AfterRead, Mode, resolve
from mithril_ckpt.restore.planning.planner import BasePlanner
from mithril_ckpt.restore.planning.saved_items import Item, Items
from mithril_ckpt.restore.planning.shards import plan_shards
from mithril_ckpt.restore.planning.tensor_subclasses import plan_shard, plan_wrapper
from mithril_ckpt.restore.planning.tensors import advice, plan_array, plan_composite, plan_tensor
from mithril_ckpt.restore.planning.unstored import plan_unstored
from mithril_ckpt.state import codecs
from mithril_ckpt.state.classes import has_fields
from mithril_ckpt.state.markers import RNG, PerRank, Replicated
from mithril_ckpt.state.place import Place
from mithril_ckpt.state.shards import Shards
from mithril_ckpt.state.tensors import PLAIN, is_dtensor


class ValuePlanner(BasePlanner):
    """`stand_in` and `namesake` are those of `plan_restore`."""

    def __init__(self, items: Items, place: Place | None, stand_in: bool = False, namesake: int = 0) -> None:
        super().__init__(items, place)
        self._stand_in, self._namesake = stand_in, namesake

    def read_now(self, *items: Item, hint: Any = ABSENT) -> list[Any]:
        read, apart = self.items.saved.read, ValuePlanner(self.items, self.place)
        assert read is not None
        apart.classes = self.classes
        apart.targets.examples = {shape: list(some) for shape, some in self.targets.examples.items()}
        planned = [apart.plan(hint, item, HINT) for item in items]
        self.mismatches |= apart.mismatches
        read(apart.targets.tensors, apart.targets.reads.tables())
        apart.targets.settle()
        return list(map(resolve, planned))

    def plan(self, live: Any, item: Item, mode: Mode) -> Any:
        if item.rivals and self.contested(item):
            return live
        if self.items.is_unstored(item) and not isinstance(live, PerRank | Replicated):
            return plan_unstored(self, live, item, mode)
        if type(live) in PLAIN and item.node == TENSOR:
            return plan_tensor(self, live, item, mode)
        tag = tag_of(item.node)
        if self.place is not None and (tag in ("per_rank", "rng") or isinstance(live, PerRank | RNG)):
            own = self._own(item, tag)
            if own is None:
                self.skipped.append(label(item.path))
                return live
            item = own
        elif tag in ("per_rank", "rng") and self.items.saved.world > 1:
            self.others_left.append(item.path)
        is_marked = tag in ("per_rank", "replicated")
        if isinstance(live, PerRank | Replicated):
            return _assign(live, self.plan(live.value, self.items.inner(item) if is_marked else item, mode))
        if is_marked and self.place is not None and (live is None or live is ABSENT):
            marker = PerRank(None) if tag == "per_rank" else Replicated(None)
            return _assign(marker, self.plan(live, self.items.inner(item), mode))
        if is_marked:
            return self.plan(live, self.items.inner(item), mode)
        if isinstance(live, Shards):
            return plan_shards(self, live, item)
        if tag == "composite" and not is_owner(live):
            return plan_composite(self, live, item, mode)
        if tag == "codec":
            return self._codec(live, item)
        if is_owner(live):
            return plan_owner(self, live, item)
        if tag == "instance" or (tag == "dict" and not mode.hint and has_fields(type(live))):
            return plan_instance(self, live, item, mode)
        if tag in ("subclass", "shard"):
            return (plan_wrapper if tag == "subclass" else plan_shard)(self, live, item, mode)
        if tag == "code":
            if callable(live) or self.place is None:
                return live if callable(live) else None
            return self.mismatch(item.path, "was a function, which only the live tensor can supply", live)
        if tag == "optimizer" and self.place is None:
            return AfterRead(partial(in_torch_form, self.plan(live, self.items.inner(item), mode)))
        if tag in tree.WRAPPERS:
            return self.plan(live, self.items.inner(item), mode)
        if tag in tree.ARRAYS:
            return plan_array(self, live, item, mode)
        if tag == "lazy":
            keeps = not isinstance(live, torch.Tensor) or is_lazy(live)
            return live if keeps else self.mismatch(item.path, "was saved before it had a shape", live)
        if not mode.hint and not _may_become(live, item, mode):
            saved = f"a {tag[:40]}" if tag else repr(item.node)[:60]
            why = f"is a {type(live).__name__}, but {saved} was saved{advice(live, mode)}"
            return self.mismatch(item.path, why, live)
        if tag in MAPPINGS:
            return plan_mapping(self, live, item, mode)
        return (plan_sequence if tag in SEQUENCES else plan_plain)(self, live, item, mode)

    def _own(self, item: Item, tag: str) -> Item | None:
        """The private value that this rank takes, if any."""
        if self._stand_in:
            return None
        if self.items.source_rank is not None:
            return item
        assert self.place is not None
        rank, world = self._namesake, self.items.saved.world
        if tag not in ("per_rank", "rng"):
            if world == 1 and tag != "replicated":
                self.spread_out.append(item.path)
            return item
        own = self.items.located(rank, item.path, tag) if rank < world else None
        if own is None:
            self.unsaved.append(item.path)
        elif world > self.place.world:
            self.others_left.append(item.path)
        return own

    def _codec(self, live: Any, item: Item) -> Any:
        if len(item.node) != 3 or type(item.node[2]) is not str:
            raise malformed(item.path, "its codec has no name")
        codec = codecs.by_name.get(name := item.node[2])
        if codec is None and self.place is not None:
            raise UnsupportedState(
                f"{show(item.path)} needs the codec {name!r}; call mc.register_codec first"
            )
        own, inside, known = codecs.by_class.get(type(live)), self.items.inner(item), len(self.mismatches)
        hint = own.encode(live) if own and own.name == name and self.needs_hint(inside) else None
        # Only DTensors need the hint; writing into plain ones would change an object that is being replaced.
        planned = self.plan(hint if holds(hint, is_dtensor) else ABSENT, inside, HINT)
        if len(self.mismatches) > known:
            return live
        return planned if codec is None else AfterRead(lambda: codec.decode(resolve(planned)))


def _assign(marker: Any, planned: Any) -> AfterRead:
    def assign() -> Any:
        if (value := resolve(planned)) is not ABSENT:
            marker.value = value
        return marker

    return AfterRead(assign)


def _may_become(live: Any, item: Item, mode: Mode) -> bool:
    """Whether a saved node may take a live value's place without dropping a tensor or an object."""
    tag = tag_of(item.node)
    is_number = type(item.node) in (int, float) or tag in ("float", "numpy_scalar")
    if is_number and not mode.module and type(live) is torch.Tensor and not (live.ndim or live.requires_grad):
        return True  # As a best loss that began as `torch.tensor(inf)` does.
    if isinstance(live, dict):
        return tag in MAPPINGS or not holds(live, is_data)
    if isinstance(live, list | tuple) and (tag in SEQUENCES or tag == "packed"):
        return tag in SEQUENCES or not holds(live, is_in_use)
    return not holds(live, is_data)
