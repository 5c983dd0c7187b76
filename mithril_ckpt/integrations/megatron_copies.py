"""Finds the ranks that have copies of the same boxes, so that they can split the work of storing them.

A `replica_id` tells a rank that its box is a copy, but not who has the others, and the main replica cannot
even tell that there are any. So the ranks compare notes, a few bytes for each key, through the store. They
do that at a Checkpointer's first two saves and never again: a count is the same on every rank, whereas a
change of the dict may show on only some. The second is for optimizers that make their state at their first
step. Of a key whose boxes are new after that, a rank cannot tell that there is a main replica, so it stores
whatever it has.

Only copies that are trained are sure to be equal. Of others, such as a BatchNorm's statistics, the main
replica is stored whole.
"""

import zlib
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.format.tree import digest
from mithril_ckpt.world.agreement import Agreement

_MEETINGS = 2
ALONE, NO_MAIN, SEVERAL_MAINS = -1, -2, -3
Holders = Sequence[int] | None
# For each of a rank's keys: digests of its name and of its boxes, and whether all and any of them are main.
Note = tuple[int, int, bool, bool]


class Form(NamedTuple):
    """What one rank has of one tensor."""

    dtype: str
    shape: tuple[int, ...]
    boxes: list[tuple[tuple[int, ...], tuple[int, ...]]]
    mains: int  # How many of the boxes are the main replica.


class Answer(NamedTuple):
    groups: list[bytes]  # Each a packed list of ranks.
    of_keys: list[int]  # For each note, its place in `groups`, or one of the three marks.


class Copies:
    """What one rank knows of the others' copies. It belongs to the training thread."""

    def __init__(self) -> None:
        self._meetings = 0
        self._forms: Mapping[str, Form] = {}
        self._holders: dict[str, Holders] = {}

    @property
    def are_due(self) -> bool:
        return self._meetings < _MEETINGS

    def find(self, agreement: Agreement, forms: Mapping[str, Form], not_trained: Container[str]) -> None:
        """All ranks call it, and all raise if one does."""
        what = "call megatron.save"
        if agreement.agree(forms != self._forms, any, (bool, bool), what):
            notes = [_note(key, form, key in not_trained) for key, form in forms.items()]
            answer = agreement.deal(
                notes, lambda every: group(every, agreement.ranks), (list[Note], Answer), what
            )
            agreement.all_or_none(lambda: _check(list(forms), answer), what, UnsupportedState)
            groups = [*map(_unpack, answer.groups), None]
            places = zip(forms, answer.of_keys, strict=True)
            self._holders = {key: None if key in not_trained else groups[at] for key, at in places}
            self._forms = forms
        self._meetings += 1

    def share(self, key: str, form: Form) -> tuple[Holders, bool]:
        """The ranks that split the storing, if any, and whether this one gives copies as well as mains."""
        if self._forms.get(key) != form:
            return None, True
        return self._holders[key], bool(self._holders[key])


def group(notes_by_rank: Sequence[Sequence[Note]], ranks: Sequence[int]) -> list[Answer]:
    """Ranks share a key if they have the same boxes of it, and one of them has all the main replicas."""
    members: dict[int, list[int]] = defaultdict(list)
    mains: dict[int, int] = defaultdict(int)
    stored = set()
    for rank, notes in zip(ranks, notes_by_rank, strict=True):
        for name, boxes, all_main, any_main in notes:
            if any_main:
                stored.add(name)
            if all_main == any_main:
                members[boxes].append(rank)
                mains[boxes] += all_main
    packed = {boxes: _pack(holders) for boxes, holders in members.items() if holders[1:] and mains[boxes]}
    answers = []
    for notes in notes_by_rank:
        places: dict[bytes, int] = {}
        of_keys = []
        for name, boxes, all_main, any_main in notes:
            if name not in stored:
                of_keys.append(NO_MAIN)
            elif boxes not in packed or all_main != any_main:
                of_keys.append(ALONE)
            else:
                of_keys.append(
                    SEVERAL_MAINS if mains[boxes] > 1 else places.setdefault(packed[boxes], len(places))
                )
        answers.append(Answer(list(places), of_keys))
    return answers


def _check(keys: list[str], answer: Answer) -> None:
    for key, place in zip(keys, answer.of_keys, strict=True):
        if place in (NO_MAIN, SEVERAL_MAINS):
            who = "no rank has" if place == NO_MAIN else "several ranks have"
            raise UnsupportedState(
                f"{who} the main replica of {key!r}. Among the ranks of the Checkpointer, exactly one copy "
                "of each part must have a replica_id of all zeros."
            )


def _note(key: str, form: Form, is_not_trained: bool) -> Note:
    boxes = msgspec.json.encode((key, form.dtype, form.shape, form.boxes, is_not_trained))
    return digest(msgspec.json.encode(key)), digest(boxes), form.mains == len(form.boxes), form.mains > 0


def _pack(ranks: list[int]) -> bytes:
    """A parallel group has even steps, so thousands of ranks take a few bytes."""
    return zlib.compress(np.diff(ranks, prepend=0).astype("<i4").tobytes())


def _unpack(packed: bytes) -> Sequence[int]:
    """As a range if it is one, which `Shards.add` takes without a look at each rank."""
    ranks = np.frombuffer(zlib.decompress(packed), "<i4").cumsum().tolist()
    even = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
    return even if list(even) == ranks else tuple(ranks)
