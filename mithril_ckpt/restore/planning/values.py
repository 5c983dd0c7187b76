"""Plans values: pairs what is live with what was saved, and says what each will be. It writes nothing."""

import io
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.format.manifest import Entry
from mithril_ckpt.format.tree import (
    ARRAYS,
    MAPPINGS,
    PAYLOADS,
    SEQUENCES,
    TENSOR,
    WRAPPERS,
    Part,
    Path,
    label,
    malformed,
    show,
    tag_of,
)
from mithril_ckpt.restore.planning.instances import plan_instance
from mithril_ckpt.restore.planning.live_values import (
    GENERATOR_SETTERS,
    algorithm_of,
    as_named_in,
    filler_of,
    holds,
    is_data,
    is_in_use,
    is_owner,
    key_for,
    may_become,
    part_for,
)
from mithril_ckpt.restore.planning.planned import ABSENT, FIXED, HINT, AfterRead, Mode, resolve
from mithril_ckpt.restore.planning.saved_items import Item, Items
from mithril_ckpt.restore.planning.shards import plan_shard
from mithril_ckpt.restore.planning.targets import Targets, difference
from mithril_ckpt.restore.planning.tensor_subclasses import plan_wrapper
from mithril_ckpt.state import codecs
from mithril_ckpt.state.classes import Classes, cure_for, has_fields, short_name
from mithril_ckpt.state.markers import RNG, PerRank, Replicated
from mithril_ckpt.state.modules import metadata_of, without_wrappers
from mithril_ckpt.state.place import Place
from mithril_ckpt.state.plain_values import decode_whole
from mithril_ckpt.state.sparse_and_quantized import put_together
from mithril_ckpt.state.tensors import NUMPY_DTYPES, PLAIN, is_dtensor
from mithril_ckpt.state.tree import FACTORIES

_T = TypeVar("_T")
_CPU = torch.device("cpu")
_NUMPY_NAMES = {dtype.name for dtype in NUMPY_DTYPES}
_DICTS = {"dict": dict, "ordered": OrderedDict, "defaultdict": defaultdict, "counter": Counter}


class ValuePlanner:
    """`place` is None for `mc.load`: whole CPU tensors, no markers, and rank 0 speaks for all."""

    NO_EXAMPLE = "was a DTensor, and no live one tells how to shard it (put its owner in the state)"

    def __init__(self, items: Items, place: Place | None, stand_in: bool = False, namesake: int = 0) -> None:
        self.items, self.place, self._stand_in, self._namesake = items, place, stand_in, namesake
        self.targets = Targets(items.saved)
        self.mismatches: dict[Path, str] = {}
        self.skipped: list[str] = []
        self.warnings: list[str] = []  # Given once the plan has been carried out.
        self.classes = Classes()
        self.rehearsals = ExitStack()  # Closing it undoes them.
        # What the result does not say for itself, and a warning must.
        self.clashes: list[Path] = []  # Names that several pipeline stages gave other values.
        self.classless: dict[Path, str] = {}  # Plain data in place of the class of this name.
        self.unjoined: list[Path] = []  # Lists of shards in place of a tensor.
        self.others_left: list[Path] = []  # Values that saved ranks had, and that no rank takes.
        self.spread_out: list[Path] = []  # Private values that every rank takes from the only one that saved.
        self.unsaved: list[Path] = []  # Private values of a rank that did not exist.
        # Generators are set after every load_state_dict, which may draw from them.
        self.last: list[Callable[[], object]] = []
        self.kept: dict[int, Any] = {}  # By id, hints whose tensors are replaced and not filled.
        self.renamed: set[Part] = set()  # The parameters that a load hook fills from keys of other names.
        self.tiled: set[int] = set()  # Buffers that objects save as views.
        self._containers: set[int] = set()

    def plan_owner(self, live: Any, item: Item) -> Any:
        """Restoring objects needs modules and optimizers planned, which in turn need this class."""
        raise NotImplementedError

    def excused(self, owner: Any, hint: Mapping[Any, Any], item: Item) -> Collection[Any]:
        """The keys in which a module's `state_dict` inside `owner`'s need not match the checkpoint."""
        return ()

    def mismatch(self, path: Path, why: str, live: _T) -> _T:
        """Notes it, and hands back the live value, which stays as it is."""
        self.mismatches.setdefault(path, why)
        return live

    def are_renamed(self, live: Sequence[Part], saved: Sequence[Part]) -> bool:
        """Whether two lists of parameters differ only where a module's load hook has changed the name."""
        endings = tuple(f".{name}" for name in self.renamed)
        pairs = zip(live, saved, strict=False)
        return len(live) == len(saved) and all(
            one == old or f".{one}".endswith(endings) for one, old in pairs
        )

    def class_for(self, item: Item, live: Any) -> Any:
        """The class that a node names. If there is none, that is noted."""
        if len(item.node) < 3 or type(item.node[2]) is not str:
            raise malformed(item.path, "its class has no name")
        return self._class(item.path, live, item.node[2])

    def _class(self, path: Path, live: Any, name: str) -> Any:
        kind = self.classes.find(name, live)
        if kind is None and self.place is None:
            self.classless.setdefault(path, name)
        elif kind is None:
            why = f"was a {short_name(name)}, and the state does not lead to that class ({cure_for(name)})"
            self.mismatch(path, why, None)
        return kind

    def key_for(self, part: Part, path: Path, live_key: Any) -> Any:
        return key_for(part, path, partial(self._class, path, live_key))

    def read_now(self, *items: Item, hint: Any = ABSENT) -> list[Any]:
        """Saved values in memory of their own, for a plan that depends on them. `hint` holds no tensor."""
        read, apart = self.items.saved.read, ValuePlanner(self.items, self.place)
        assert read is not None
        apart.classes = self.classes
        apart.targets.examples = {shape: list(some) for shape, some in self.targets.examples.items()}
        planned = [apart.plan(hint, item, HINT) for item in items]
        self.mismatches |= apart.mismatches
        read(apart.targets.tensors, apart.targets.reads.tables())
        apart.targets.settle()
        return list(map(resolve, planned))

    def contested(self, item: Item) -> bool:
        rank = self.items.dissenter(item) if item.rivals else None
        if rank is not None and self.place is None:
            (self.clashes if item.staged else self.others_left).append(item.path)
            return False
        if rank is not None:
            self.mismatch(
                item.path,
                f"differed between ranks {item.rank} and {rank}, so it has no one value at another world "
                "size (save it as mc.PerRank, or in mc.Merged under a name that no other stage has, or leave "
                "its key out)",
                None,
            )
        return rank is not None

    def plan(self, live: Any, item: Item, mode: Mode) -> Any:
        """What `live` will be: a value, a `AfterRead`, or `live` itself when it is skipped."""
        if item.rivals and self.contested(item):
            return live
        if type(live) in PLAIN and item.node == TENSOR:
            return self._tensor(live, item, mode)
        tag = tag_of(item.node)
        if self.place is not None and (tag in ("per_rank", "rng") or isinstance(live, PerRank | RNG)):
            own = self._own(item, tag)
            if own is None:
                self.skipped.append(label(item.path))
                return live
            item = own
        elif tag in ("per_rank", "rng") and self.items.saved.world > 1:
            self.others_left.append(item.path)
        if isinstance(live, PerRank | Replicated):
            marked = self.items.inner(item) if tag in ("per_rank", "replicated") else item
            return self._assign(live, self.plan(live.value, marked, mode))
        if tag in ("per_rank", "replicated"):
            planned = self.plan(live, self.items.inner(item), mode)
            if self.place is None or not (live is None or live is ABSENT):
                return planned
            return self._assign((PerRank if tag == "per_rank" else Replicated)(None), planned)
        if tag == "composite" and not is_owner(live):
            return self._composite(live, item, mode)
        if tag == "codec":
            return self._codec(live, item)
        if is_owner(live):
            return self.plan_owner(live, item)
        if tag == "instance" or (tag == "dict" and not mode.hint and has_fields(type(live))):
            return plan_instance(self, live, item, mode)
        if tag in ("subclass", "shard"):
            return (plan_wrapper if tag == "subclass" else plan_shard)(self, live, item, mode)
        if tag == "code":
            if callable(live) or self.place is None:
                return live if callable(live) else None
            return self.mismatch(item.path, "was a function, which only the live tensor can supply", live)
        if tag == "optimizer" and self.place is None:
            return AfterRead(partial(_in_torch_form, self.plan(live, self.items.inner(item), mode)))
        if tag in WRAPPERS:
            return self.plan(live, self.items.inner(item), mode)
        if tag in ARRAYS:
            return self._array(live, item, mode)
        if tag == "lazy":
            keeps = not isinstance(live, torch.Tensor) or is_lazy(live)
            return live if keeps else self.mismatch(item.path, "was saved before it had a shape", live)
        if not mode.hint and not may_become(live, "number" if _is_number(item) and not mode.module else tag):
            why = f"is a {type(live).__name__}, but {_describe(item)} was saved"
            return self.mismatch(item.path, why + _cure(live, mode), live)
        if tag in MAPPINGS:
            return self._mapping(live, item, mode)
        return self._sequence(live, item, mode) if tag in SEQUENCES else self._leaf(live, item, mode)

    def _own(self, item: Item, tag: str) -> Item | None:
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

    def _assign(self, marker: Any, planned: Any) -> AfterRead:
        def assign() -> Any:
            if (value := resolve(planned)) is not ABSENT:
                marker.value = value
            return marker

        return AfterRead(assign)

    def _codec(self, live: Any, item: Item) -> Any:
        if len(item.node) != 3 or type(item.node[2]) is not str:
            raise malformed(item.path, "its codec has no name")
        codec = codecs.by_name.get(item.node[2])
        if codec is None and self.place is not None:
            raise UnsupportedState(
                f"{show(item.path)} needs the codec {item.node[2]!r}; call mc.register_codec first"
            )
        own, inside, known = codecs.by_class.get(type(live)), self.items.inner(item), len(self.mismatches)
        hint = own.encode(live) if own and own.name == item.node[2] and self.needs_hint(inside) else None
        # Only DTensors need the hint; writing into plain ones would change an object that is being replaced.
        planned = self.plan(hint if holds(hint, is_dtensor) else ABSENT, inside, HINT)
        if len(self.mismatches) > known:
            return live
        return planned if codec is None else AfterRead(lambda: codec.decode(resolve(planned)))

    def _composite(self, live: Any, item: Item, mode: Mode) -> Any:
        inside, known = self.items.inner(item), len(self.mismatches)
        fields = self.items.members(inside)
        if not fields.keys() >= {"shape", "dtype", "kind"}:
            raise malformed(item.path, "it lacks a field")
        saved = [decode_whole(fields[name].node, item.path) for name in ("kind", "dtype", "shape")]
        in_place = isinstance(live, torch.Tensor) and not mode.hint
        if in_place:
            kind = "quantized" if live.is_quantized else str(live.layout).removeprefix("torch.")
            if (own := [kind, live.dtype, live.shape]) != saved:
                return self.mismatch(item.path, f"is {own}, but {saved} was saved", live)
        planned = self.plan(ABSENT, inside, HINT)
        if len(self.mismatches) > known:
            return live

        def build() -> Any:
            try:
                tensor = put_together(resolve(planned))
            except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
                raise malformed(item.path, error) from None
            if not in_place:
                return tensor
            with torch.no_grad():
                if live.layout not in (torch.strided, torch.sparse_coo):
                    live.resize_as_sparse_(tensor.to(live.device))
                return live.copy_(tensor)

        return AfterRead(build)

    def needs_hint(self, item: Item) -> bool:
        """Whether the live object's `state_dict` can tell anything. A data loader's starts its workers."""
        tag = tag_of(item.node)
        if tag == "tensor":
            entry = self.targets.entry(item)
            return entry.dtensor or entry.device != "cpu" or entry.dtype not in ("uint8", "int64")
        if tag == "enum":  # An object may name its class nowhere else.
            return True
        if tag in ("dict", "list", "tuple", "deque", "counter") or (tag == "ordered" and len(item.node) < 4):
            return any(map(self.needs_hint, self.items.members(item).values()))
        return tag in WRAPPERS or tag in MAPPINGS or tag in SEQUENCES

    def _tensor(self, live: Any, item: Item, mode: Mode) -> Any:
        entry = self.targets.entry(item)
        if why := difference(live, entry):
            if not mode.hint or (is_dtensor(live) and mode.make is None):
                return self.mismatch(item.path, why + _cure(live, mode), live)
        elif mode.hint and not mode.module and (home := self.targets.home_of(item, entry)) is not None:
            if not isinstance(live, torch.nn.Parameter) and not is_dtensor(live):
                return home
            self.targets.fill(live, item, entry)
            return live
        elif mode.hint and not mode.module and self._is_unfit(live, item, entry, mode):
            pass
        elif self.targets.shared and item.path in self.targets.shared:
            if entry.overlaps or not self.targets.knows_order(item):
                return self.targets.fill_if_harmless(live, item, entry)
            return self.targets.make(item, entry, live.device)
        elif self.targets.fill(live, item, entry, tied=mode.module):
            return live
        elif mode.make is None:
            return self.targets.make(
                item, entry, live.device, live, saved_order=self.targets.knows_order(item)
            )
        return mode.make(item, entry) if mode.make else self.targets.make(item, entry, live.device)

    def _is_unfit(self, hint: Any, item: Item, entry: Entry, mode: Mode) -> bool:
        """Whether a hint of the right shape still has to give way to a new tensor."""
        if self.targets.is_reordered(hint, item, entry):  # Kernels round, and fused ones index, by the order.
            return not hint.requires_grad
        # An object's view into something larger, such as its data set, is not ours to write through.
        if mode.make is not None or type(hint) is not torch.Tensor or hint.requires_grad:
            return False
        storage = hint.untyped_storage()
        return storage.nbytes() > hint.nbytes and storage.data_ptr() not in self.tiled

    def _array(self, live: Any, item: Item, mode: Mode) -> Any:
        if isinstance(live, torch.Tensor) and not is_lazy(live):
            return self._tensor(live, item, mode)
        entry = self.targets.entry(item)
        if not mode.hint and not isinstance(live, torch.Tensor) and holds(live, is_data):
            return self.mismatch(item.path, f"is a {type(live).__name__}, but a tensor was saved", live)
        if isinstance(live, np.ndarray) and not mode.hint:  # No guard sees an object write to its array.
            if (live.shape, live.dtype.name) != (entry.shape, entry.dtype):
                why = f"is {live.dtype} of shape {live.shape}, but {entry.dtype} of {entry.shape} was saved"
                return self.mismatch(item.path, why + _cure(live, mode), live)
            if (planned := self._into_array(live, item, entry)) is not None:
                return planned
        if item.node[0] == "numpy":
            if entry.dtype not in _NUMPY_NAMES:
                raise malformed(item.path, f"NumPy has no {entry.dtype}")
            return self.targets.make(item, entry, _CPU).numpy()
        return mode.make(item, entry) if mode.make else self._new_tensor(live, item, entry, mode)

    def _into_array(self, live: Any, item: Item, entry: Entry) -> Any:
        """None when the array cannot take the values in place."""
        if not live.flags.writeable or live.dtype not in NUMPY_DTYPES:
            return None
        if live.flags.aligned and all(stride > 0 and not stride % live.itemsize for stride in live.strides):
            return live if self.targets.fill(torch.from_numpy(live), item, entry, tied=False) else None
        scratch = self.targets.make(item, entry, _CPU)

        def copy() -> Any:
            np.copyto(live, scratch.numpy())
            return live

        return AfterRead(copy)

    def _new_tensor(self, live: Any, item: Item, entry: Entry, mode: Mode) -> Any:
        if self.place is None:
            return self.targets.make(item, entry, _CPU)
        if entry.dtensor and mode.hint:
            if (like := self.targets.example(entry.shape, item.path)) is not None:
                known = self.targets.knows_order(item)
                return self.targets.make(item, entry, like.device, like, saved_order=known)
            if len(self.place.ranks) > 1:
                return self.mismatch(item.path, self.NO_EXAMPLE, live)
        return self.targets.make(
            item, entry, live.device if isinstance(live, torch.Tensor) else _device_for(entry)
        )

    def _leaf(self, live: Any, item: Item, mode: Mode) -> Any:
        node, path = item.node, item.path
        if tag_of(node) in PAYLOADS and node[-1] is None:
            payload = self.targets.make(item, self.targets.entry(item, payload=True), _CPU)
            later = AfterRead(lambda: decode_whole([*node[:-1], payload.numpy()], path))
            return (
                self._fill(live, later, mode) if node[0] == "bytes_io" and type(live) is io.BytesIO else later
            )
        if not tag_of(node):
            return node
        value = decode_whole(node, path, partial(self._class, path, live))
        if path in self.mismatches:
            return live
        if type(value) is type(live) and filler_of(live):
            return self._fill(live, value, mode)
        if type(value) is type(live) and type(live) in GENERATOR_SETTERS and not mode.hint:
            if algorithm_of(live) != algorithm_of(value):
                return self.mismatch(
                    path,
                    f"is a {algorithm_of(live)} generator, but a {algorithm_of(value)} one was saved",
                    live,
                )
            self.last.append(lambda: GENERATOR_SETTERS[type(live)](live, value))
            return live
        return value

    def _fill(self, live: Any, planned: Any, mode: Mode) -> Any:
        filler = filler_of(live)
        if filler is None or not self.may_change(live, mode):
            return planned

        def fill() -> Any:
            filler(live, resolve(planned))
            return live

        return AfterRead(fill)

    def may_change(self, container: Any, mode: Mode) -> bool:
        """In place, so that other references see it; but a template like `[[]] * 3` gives one list thrice."""
        if mode.hint or id(container) in self._containers:
            return False
        self._containers.add(id(container))
        return True

    def _mapping(self, live: Any, item: Item, mode: Mode) -> AfterRead:
        node, path, plan = item.node, item.path, self.plan
        members = self.items.members(item)
        old = live if isinstance(live, Mapping) else {}
        # A module's state_dict inside another object's is held to its keys and shapes.
        of_module = mode.hint and hasattr(old, "_metadata")
        excused = self.excused(mode.owner, old, item) if of_module else ()
        if id(old) in self.kept:
            old = {key: v.detach().clone() if torch.is_tensor(v) else v for key, v in old.items()}
        keys = (
            list(members)
            if set(map(type, members)) <= {str, int}
            else [self.key_for(part, path, next(iter(old), None)) for part in members]
        )
        if path in self.mismatches:
            return AfterRead(lambda: live)
        keys = as_named_in(old, keys) if of_module else keys
        planned = {}
        for key, member in zip(keys, members.values(), strict=True):
            value = old.get(key, ABSENT)
            if key in excused:
                planned[key] = plan(value, member, mode._replace(module=True))
            elif of_module and value is ABSENT:
                self.mismatch(member.path, "is in the checkpoint, but not in the module", None)
            else:
                planned[key] = plan(value, member, FIXED if of_module and torch.is_tensor(value) else mode)
        if of_module or not mode.hint:
            for key in old.keys() - planned.keys():
                if key not in excused and holds(old[key], is_data):
                    planned[key] = self.mismatch(
                        (*path, part_for(key, path)), "is not in the checkpoint", old[key]
                    )
        kind: Any = _DICTS[node[0]]
        result = old if type(old) is kind and old is live and self.may_change(old, mode) else kind()
        if kind is defaultdict and result is not live:
            name = node[3] if len(node) > 3 and type(node[3]) is str else ""
            result.default_factory = getattr(live, "default_factory", None) or FACTORIES.get(name)
        metadata = decode_whole(node[3], path) if kind is OrderedDict and len(node) > 3 else None
        if of_module and isinstance(metadata, dict):
            saved = {without_wrappers(str(name)): one for name, one in metadata.items()}
            for name in metadata_of(live).keys() - metadata.keys():
                if (bare := without_wrappers(str(name))) in saved:
                    metadata[name] = saved[bare]

        def build() -> Any:
            values = {key: resolve(value) for key, value in planned.items()}
            result.clear()
            for key, value in values.items():
                if value is not ABSENT:
                    result[key] = value
            if metadata is not None:
                result._metadata = metadata
            return result

        return AfterRead(build)

    def _sequence(self, live: Any, item: Item, mode: Mode) -> AfterRead:
        node, path = item.node, item.path
        members = self.items.members(item)
        old = list(live) if isinstance(live, list | tuple | deque) else []
        hints = old + [ABSENT] * (len(members) - len(old))
        planned = [
            self.plan(hint, member, mode) for hint, member in zip(hints, members.values(), strict=False)
        ]
        if not mode.hint and holds(old[len(members) :], is_in_use):
            planned += self.mismatch(
                path, f"has {len(old)} members, but {len(members)} were saved", old[len(members) :]
            )
        make = _maker(live, item, len(members))
        same = type(live) is list if node[0] == "list" else type(live) is deque and [live.maxlen] == node[2:]
        in_place = same and self.may_change(live, mode)

        def build() -> Any:
            values = [None if value is ABSENT else value for value in map(resolve, planned)]
            if not in_place:
                return make(values)
            live.clear()
            live.extend(values)
            return live

        return AfterRead(build)


def _maker(live: Any, item: Item, length: int) -> Callable[[list[Any]], Any]:
    """A class is never found by its name: a named tuple takes the live value's class, or gets a new one."""
    tag, _, *details = item.node
    make: Callable[[list[Any]], Any] = tuple if tag == "tuple" else list
    try:
        if tag == "deque":
            make = partial(deque, maxlen=details[0])
        elif tag == "namedtuple":
            name, fields = details
            same = hasattr(live, "_make") and list(live._fields) == fields
            kind: Any = type(live) if same else namedtuple(name, fields, rename=True)
            make = kind._make
        make([None] * length)
    except (IndexError, TypeError, ValueError, OverflowError, SyntaxError) as error:
        raise malformed(item.path, error) from None
    return make


def _device_for(entry: Entry) -> torch.device:
    if entry.device == "cuda" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return _CPU


def _in_torch_form(planned: Any) -> Any:
    """`Optimizer.load_state_dict` looks in `state` for what belongs to no parameter too."""
    loaded = resolve(planned)
    with suppress(KeyError, TypeError, AttributeError):
        names = {name for group in loaded["param_groups"] for name in group["params"]}
        if not names.isdisjoint(loaded["other_state"]):
            return loaded
        numbers = set(range(len(names)))
        if any(isinstance(one, dict) and one.keys() >= numbers for one in loaded["other_state"].values()):
            _renumber(loaded)  # A table there goes by the parameters' numbers, which must stay.
        loaded["state"].update(loaded.pop("other_state"))
    return loaded


def _renumber(optimizer: dict[str, Any]) -> None:
    numbers: dict[Any, int] = {}
    for group in optimizer["param_groups"]:
        group["params"] = [numbers.setdefault(name, len(numbers)) for name in group["params"]]
    optimizer["state"] = {numbers[name]: state for name, state in optimizer["state"].items()}


def _is_number(item: Item) -> bool:
    return type(item.node) in (int, float) or tag_of(item.node) in ("float", "numpy_scalar")


def _cure(live: Any, mode: Mode) -> str:
    return (
        ""
        if mode.hint or mode.module or holds(live, is_in_use)
        else " (None in its place takes what was saved)"
    )


def _describe(item: Item) -> str:
    tag = tag_of(item.node)
    return f"a {tag[:40]}" if tag else repr(item.node)[:60]
