"""What the planners of all kinds of value share: the plan so far, and what it has to report."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from mithril_ckpt.format.tree import MAPPINGS, SEQUENCES, WRAPPERS, Part, Path, malformed, tag_of
from mithril_ckpt.restore.planning.hyperparameters import Hyperparameters
from mithril_ckpt.restore.planning.live_values import key_for
from mithril_ckpt.restore.planning.planned import ABSENT, Mode
from mithril_ckpt.restore.planning.saved_items import Item, Items
from mithril_ckpt.restore.planning.targets import Targets
from mithril_ckpt.state.classes import Classes, cure_for, short_name
from mithril_ckpt.state.place import Place

_T = TypeVar("_T")
MISSING, UNEXPECTED = "is not in the checkpoint", "is in the checkpoint, but not in the module"
NO_EXAMPLE = "was a DTensor, and no live one tells how to shard it (put its owner in the state)"


class BasePlanner(ABC):
    """Owns one plan while it is made, on the thread that restores.

    `place` is None for `mc.load`: whole CPU tensors, no markers, and rank 0 speaks for all.
    """

    def __init__(self, items: Items, place: Place | None) -> None:
        self.items, self.place, self.targets = items, place, Targets(items.saved)
        self.mismatches: dict[Path, str] = {}
        self.skipped: list[str] = []
        self.warnings: list[str] = []  # Given once the plan has been carried out.
        self.classes = Classes()
        self.strict = True
        self.hyperparameters: Hyperparameters | None = None  # Without, settings are loaded and no more.
        self.rehearsals = ExitStack()  # Closing it undoes them.
        # What the result does not say for itself, and a warning must.
        self.clashes: list[Path] = []  # Names that several pipeline stages gave other values.
        self.classless: dict[Path, str] = {}  # Plain data in place of the class of this name.
        self.unjoined: list[Path] = []  # Lists of shards in place of a tensor.
        self.unstored: list[Path] = []  # Tensors that are left out, since they have only a fingerprint.
        self.others_left: list[Path] = []  # Values that saved ranks had, and that no rank takes.
        self.spread_out: list[Path] = []  # Private values that every rank takes from the only one that saved.
        self.unsaved: list[Path] = []  # Private values of a rank that did not exist.
        self.waiting: list[Callable[[], None]] = []  # Optimizers, to be planned once all modules are.
        self.last: list[Callable[[], object]] = []  # Sets generators, which any load may have drawn from.
        self.sets_rng = False
        self.loaded: set[int] = set()  # The ids of the optimizers and other objects that it restores.
        self.parameter_names: list[tuple[Path, dict[int, str]]] = []  # For each module, by id.
        self.renamed: set[Part] = set()  # The parameters that a load hook fills from keys of other names.
        self.kept_hints: dict[int, Any] = {}  # By id, those whose tensors are replaced and not filled.
        self.flat_buffers: set[int] = set()  # The addresses of those that objects save as views.
        self._containers: set[int] = set()

    @abstractmethod
    def plan(self, live: Any, item: Item, mode: Mode) -> Any:
        """What `live` will be: a value, an `AfterRead`, or `live` itself when it is skipped."""

    @abstractmethod
    def read_now(self, *items: Item, hint: Any = ABSENT) -> list[Any]:
        """Saved values in memory of their own, for a plan that depends on them. `hint` holds no tensor."""

    def mismatch(self, path: Path, why: str, live: _T) -> _T:
        """Notes it, and hands back the live value, which stays as it is."""
        self.mismatches.setdefault(path, why)
        return live

    def are_renamed(self, live: Sequence[Part], saved: Sequence[Part]) -> bool:
        """Whether two lists of parameters differ only where a module's load hook has changed the name."""
        endings = tuple(f".{name}" for name in self.renamed)
        changed = (name for name, old in zip(live, saved, strict=True) if name != old)
        return len(live) == len(saved) and all(f".{name}".endswith(endings) for name in changed)

    def class_for(self, item: Item, live: Any) -> Any:
        """The class that a node names. If there is none, that is noted."""
        if len(item.node) < 3 or type(item.node[2]) is not str:
            raise malformed(item.path, "its class has no name")
        return self.find_class(item.path, live, item.node[2])

    def find_class(self, path: Path, live: Any, name: str) -> Any:
        kind = self.classes.find(name, live)
        if kind is None and self.place is None:
            self.classless.setdefault(path, name)
        elif kind is None:
            why = f"was a {short_name(name)}, and the state does not lead to that class ({cure_for(name)})"
            self.mismatch(path, why, None)
        return kind

    def key_for(self, part: Part, path: Path, live_key: Any) -> Any:
        return key_for(part, path, partial(self.find_class, path, live_key))

    def contested(self, item: Item) -> bool:
        """Whether ranks saved different values here, which is then noted. `mc.load` takes the lowest's."""
        if not item.rivals or (rank := self.items.dissenter(item)) is None:
            return False
        if self.place is None:
            (self.clashes if item.staged else self.others_left).append(item.path)
            return False
        why = (
            f"differed between ranks {item.rank} and {rank}, so it has no one value at another world size "
            "(save it as mc.PerRank, or in mc.Merged under a name that no other stage has, or leave its "
            "key out)"
        )
        return self.mismatch(item.path, why, True)

    def needs_hint(self, item: Item) -> bool:
        """Whether the live object's `state_dict` can tell anything. A data loader's starts its workers."""
        tag = tag_of(item.node)
        if tag == "tensor":
            entry = self.targets.entry(item)
            return (
                entry.dtensor
                or entry.shards
                or entry.device != "cpu"
                or entry.dtype not in ("uint8", "int64")
            )
        if tag == "enum":  # An object may name its class nowhere else.
            return True
        if tag in ("dict", "list", "tuple", "deque", "counter") or (tag == "ordered" and len(item.node) < 4):
            return any(map(self.needs_hint, self.items.members(item).values()))
        return tag in WRAPPERS or tag in MAPPINGS or tag in SEQUENCES

    def may_change(self, container: Any, mode: Mode) -> bool:
        """In place, so that other references see it; but a template like `[[]] * 3` gives one list thrice."""
        if mode.hint or id(container) in self._containers:
            return False
        self._containers.add(id(container))
        return True
