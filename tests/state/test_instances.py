"""Dataclasses, namespaces, enums, dates, buffers and configs: no pickle, and no import by name."""

import argparse
import copy
import dataclasses
import datetime as dt
import enum
import io
import sys
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn, optim

from mithril_ckpt.errors import CheckpointWarning, StateMismatch, UnsupportedState
from tests.support.sameness import assert_same
from tests.support.saved_images import Images, save

pytestmark = pytest.mark.filterwarnings("error")


class Phase(enum.Enum):
    WARM = enum.auto()
    MAIN = enum.auto()


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 5


class Parts(enum.Flag):
    HEAD = 1
    BODY = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    loss: float
    phase: Phase = Phase.WARM


@dataclasses.dataclass
class Progress:
    step: int = 0
    records: list[Record] = dataclasses.field(default_factory=list)
    best: Record | None = None


class Tracker:
    def __init__(self, held=None):
        self.held = held

    def state_dict(self):
        return {"held": self.held}

    def load_state_dict(self, state):
        self.held = state["held"]


def renamed(images, old, new):
    return Images([(images.receipts[0], images.images[0], images.manifests[0].replace(old, new))])


@pytest.mark.parametrize(
    "value",
    [
        dt.date(2024, 2, 29),
        dt.datetime(2024, 10, 27, 2, 30, 1, 7, ZoneInfo("Europe/Berlin"), fold=1),
        dt.datetime(1, 1, 1, tzinfo=dt.UTC),
        dt.datetime.max,
        dt.time(23, 59, tzinfo=dt.timezone(dt.timedelta(hours=-3, seconds=1), "odd")),
        dt.timedelta(days=-2, microseconds=1),
        {dt.date.min: {dt.timedelta.max}},
        argparse.Namespace(lr=0.1, **{"a-b": [1], "inner": SimpleNamespace(x=None)}),
    ],
    ids=repr,
)
def test_classes_of_the_fixed_list_need_no_live_value(value):
    images, state = save({"v": value, "t": Tracker(value)}), {"v": None, "t": Tracker()}
    images.restore(state)
    assert {repr(one) for one in (state["v"], state["t"].held, images.load()["v"])} == {repr(value)}


def test_a_dataclass_is_filled_in_place_and_leads_to_the_classes_in_its_annotations():
    saved = Progress(7, [Record(0.5), Record(0.25, Phase.MAIN)], Record(0.25))
    saved.note = "kept"
    live = Progress()
    live.stale, records, state = 1, live.records, {"p": live}
    save({"p": saved}).restore(state)
    assert state["p"] is live and live.records is records and vars(live) == vars(saved)
    assert live.records[1].phase is Phase.MAIN


def test_a_dataclass_may_hold_the_model_and_its_optimizer():
    @dataclasses.dataclass(frozen=True)
    class Job:
        optimizer: optim.Optimizer
        model: nn.Module
        step: int

    def make(step):
        model = nn.Linear(2, 2)
        return Job(optim.Adam(model.parameters()), model, step)

    running, fresh = make(3), make(0)
    running.model(torch.ones(2)).sum().backward()
    running.optimizer.step()
    state = {"job": fresh}
    save({"job": running}).restore(state)
    assert (state["job"].step, fresh.step) == (3, 0) and state["job"].model is fresh.model
    assert_same(fresh.model.state_dict(), running.model.state_dict())
    assert_same(fresh.optimizer.state_dict(), running.optimizer.state_dict())
    with pytest.raises(StateMismatch, match="is a Job, but 1 was saved"):
        save({"job": 1}).restore(state)


def test_a_field_added_since_keeps_its_value_and_is_named():
    old = dataclasses.make_dataclass("Progress", ["step"])(4)
    live = Progress(best=Record(1.0))
    with pytest.warns(CheckpointWarning, match="saved without its field '(records|best)'"):
        assert save({"p": old}).restore({"p": live}) == ["p['records']", "p['best']"]
    assert live == Progress(4, [], Record(1.0))


def test_enums_come_back_as_values_keys_and_members_of_sets():
    saved = {
        "now": Phase.MAIN,
        "by": {Level.HIGH: {Phase.WARM}},
        "parts": [Parts.HEAD | Parts.BODY, Parts(0)],
    }
    state = {"now": Phase.WARM, "by": {Level.LOW: 0}, "parts": [Parts.HEAD]}
    save(saved).restore(state)
    assert_same(state, saved)


def test_an_enum_goes_by_name():
    images, state = save({"p": Phase.MAIN}), {"p": enum.Enum("Phase", "NEW WARM MAIN").NEW}
    images.restore(state)
    assert (state["p"].name, state["p"].value) == ("MAIN", 3)
    with pytest.raises(UnsupportedState, match=r"state\['p'\]: Phase has no member 'MAIN'; put it back"):
        images.restore({"p": enum.Enum("Phase", "WARM").WARM})


def test_an_object_may_use_a_class_that_only_its_state_dict_names():
    @dataclasses.dataclass
    class Local:
        count: int

    class Counter(Tracker):
        def state_dict(self):
            return Local(self.held)

        def load_state_dict(self, state):
            self.held = state.count

    fresh = Counter(0)
    save({"c": Counter(3)}).restore({"c": fresh})
    assert fresh.held == 3


@pytest.mark.parametrize(
    ("value", "plain"),
    [(Progress(2), vars(Progress(2))), (Phase.MAIN, "MAIN"), (Level.HIGH, 5), ({Phase.WARM: 1}, {"WARM": 1})],
)
def test_a_class_that_nothing_leads_to_is_named_and_its_cure_works(value, plain):
    kind = type(next(iter(value)) if isinstance(value, dict) else value)
    images, state, cure = save({"v": value}), {"v": None}, rf"add_safe_globals\(\[{kind.__name__}\]\)"
    with pytest.raises(StateMismatch, match=cure):
        images.restore(state)
    with pytest.warns(CheckpointWarning, match=rf"state\['v'\] is loaded as plain data.*{cure}"):
        assert_same(images.load()["v"], plain)
    with torch.serialization.safe_globals([kind]):
        images.restore(state)
        assert_same([state["v"], images.load()["v"]], [value, value])


def test_a_name_in_a_checkpoint_imports_nothing_and_makes_no_other_class(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("import dataclasses\n@dataclasses.dataclass\nclass Trap: pass")
    monkeypatch.syspath_prepend(tmp_path)
    images, name = save({"v": Progress()}), f"{__name__}:Progress".encode()
    for other in (b"planted:Trap", f"{__name__}:Tracker".encode(), b"subprocess:Popen"):
        with pytest.raises(StateMismatch, match="does not lead to that class"):
            renamed(images, name, other).restore({"v": Tracker().held})
    assert "planted" not in sys.modules


def test_a_dict_and_an_instance_restore_into_each_other():
    plain, live = {"step": 3, "records": [], "best": None}, {"a": {}, "b": Progress()}
    save({"a": Progress(3), "b": plain}).restore(live)
    assert live == {"a": plain, "b": Progress(3)}


@pytest.mark.parametrize("size", [5, 100_000])
def test_a_buffer_keeps_its_bytes_and_position(size):
    saved, live = io.BytesIO(bytes(range(5)) * (size // 5)), io.BytesIO(b"x" * 200_000)
    saved.seek(2)
    images, state = save({"b": saved}), {"b": live}
    images.restore(state)
    assert state["b"] is live
    for buffer in (live, images.load()["b"]):
        assert (buffer.tell(), buffer.getvalue()) == (2, saved.getvalue())


@dataclasses.dataclass
class Schema:
    lr: float = 0.1
    phase: Phase = Phase.WARM
    tags: list[str] = dataclasses.field(default_factory=list)


def test_a_config_keeps_its_interpolations_flags_and_cached_values():
    numbers = iter(range(9))
    OmegaConf.register_resolver("ticket", lambda: next(numbers), use_cache=True, replace=True)
    saved = OmegaConf.create(
        {"a": {"n": 2}, "b": "${a.n}", "c": "???", "l": [1, {"x": 1.0}], "t": "${ticket:}"}
    )
    OmegaConf.set_struct(saved, True)
    assert saved.t == 0
    live = OmegaConf.create({"a": {"n": 1, "old": 1}, "l": [1, {"x": 1}]}, flags={"readonly": True})
    images, part = save({"c": saved, "part": OmegaConf.create({"n": 1, "p": {"m": "${n}"}}).p}), live.a
    images.restore({"c": live})
    loaded = images.load()
    for config in (live, loaded["c"]):
        assert repr(sorted(OmegaConf.to_container(config).items())) == repr(
            sorted(OmegaConf.to_container(saved).items())
        )
        assert (config.b, config.t) == (2, 0)
    assert part == {"n": 2} and OmegaConf.is_struct(loaded["c"]) and loaded["part"].m == 1


def test_a_structured_config_keeps_its_types():
    live, saved = OmegaConf.structured(Schema), OmegaConf.structured(Schema(0.5, Phase.MAIN, ["a"]))
    save({"c": saved}).restore({"c": live})
    assert OmegaConf.to_object(live) == Schema(0.5, Phase.MAIN, ["a"])


def test_a_part_of_a_config_that_does_not_resolve_is_refused_and_the_whole_is_not():
    whole = OmegaConf.create({"part": {"x": "${later}"}})
    with pytest.raises(UnsupportedState, match=r"state\['c'\].*save the whole config"):
        save({"c": whole.part})
    assert OmegaConf.to_container(save({"c": whole}).load()["c"]) == {"part": {"x": "${later}"}}


def test_saving_freezes_an_instance():
    live = Progress(1, [Record(0.5)])
    images, want = save({"p": live}), copy.deepcopy(live)
    live.records.append(Record(0.1))
    images.restore({"p": live})
    assert live == want


def test_what_has_more_to_it_than_attributes_is_refused():
    class Zone(dt.tzinfo):
        pass

    closed = io.BytesIO()
    closed.close()
    both = dataclasses.make_dataclass("Both", ["a"], bases=(dict,))(1)
    for value in (both, closed, dt.time(tzinfo=Zone()), argparse.Namespace(f=print)):
        with pytest.raises(UnsupportedState, match=r"state\['v'\].* cannot be saved"):
            save({"v": value})
