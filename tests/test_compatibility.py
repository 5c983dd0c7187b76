"""What every later release must keep: the checkpoints in tests/fixtures, and the interface in api.txt."""

import dataclasses
import json
import re
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
import typer

import mithril_ckpt as mc
from mithril_ckpt._native import crc32c
from mithril_ckpt.cli.main import app
from mithril_ckpt.restore.catalog import Step
from mithril_ckpt.world.watch import Watch
from tests.fixtures import make, make_v2
from tests.support.frozen import shared_parts
from tests.support.interface import APART, PINNED, exports_of, meaning, parameters_of
from tests.support.runs import open_run
from tests.support.sameness import assert_same

FIXTURES = Path(make.__file__).parent


@pytest.fixture
def v1(tmp_path):
    return shutil.copytree(FIXTURES / "v1", tmp_path / "v1")


def fresh_state():
    model = make.model_at(50)
    return {"model": model, "optim": make.optimizer_for(model)}


def assert_trained(state, step):
    for parameter, expected in zip(
        state["model"].parameters(), make.model_at(step).parameters(), strict=True
    ):
        assert torch.equal(parameter, expected)
        assert (state["optim"].state[parameter]["momentum_buffer"] == 2).all()


def test_a_single_process_run_opens_with_its_history(v1):
    assert_same(mc.load(v1 / "single")["values"], make.values())
    assert mc.load(v1 / "single", 2, epoch=1)["line"] == "old"
    with mc.Checkpointer(v1 / "single") as ckpt:
        assert [(step.step, step.epoch) for step in ckpt.steps()] == [(1, 1), (2, 2)]
        for asked, step, line in [("first", 1, "old"), (None, 2, "new")]:
            state = fresh_state() | {"line": None, "rng": mc.RNG()}
            assert (ckpt.restore(state, asked).step, state["line"]) == (step, line)
            assert_trained(state, step)
        ckpt.save(3, state)
    assert mc.load(v1 / "single", 3, epoch=3)["line"] == "new"


def restore_own_value(me):
    state = {"own": mc.PerRank(None)}
    me.ckpt.restore(state)
    return state["own"].value


def test_a_sharded_run_opens_whole_and_by_rank(v1, launch):
    state = fresh_state() | {"shared": None}
    mc.load_into(state, v1 / "sharded")
    assert_trained(state, 1)
    assert state["shared"].value.tolist() == list(range(100))
    job = launch.job("aa")
    job.call(open_run, v1 / "sharded")
    assert job.call(restore_own_value) == [0, 1]


def test_a_replica_group_resumes_with_its_absent_replica(v1):
    make.launch("replicas", v1 / "replicas", 4, -1, replicas=3)
    with mc.Checkpointer(v1 / "replicas") as ckpt:
        for replica, cursor in enumerate([4, 40, 200]):
            state = fresh_state() | {"cursor": None}
            ckpt.restore(state, replica=replica)
            assert_trained(state, 4)
            assert state["cursor"] == cursor


@pytest.mark.parametrize("record", ["epochs/1", "commits/e1-g0-s1"])
@pytest.mark.parametrize(
    ("change", "refusal"),
    [({"version": 3}, "version 3"), ({"required": ["cipher"]}, "needs .'cipher'"), ({"note": "new"}, None)],
)
def test_a_newer_format_is_refused_and_an_unknown_field_is_not(v1, record, change, refusal):
    path = v1 / "sharded" / record / "zarr.json"
    node = json.loads(path.read_text())
    sealed = node["attributes"]["mithril"]
    sealed["record"] |= change
    sealed["crc32c"] = crc32c(json.dumps(sealed["record"]).encode())
    path.write_text(json.dumps(node))
    if refusal:
        with pytest.raises(mc.UnsupportedFormat, match=f"{refusal}.*Upgrade"):
            mc.load(v1 / "sharded")
    else:
        assert mc.load(v1 / "sharded")["own"] == 0


@pytest.fixture
def v2(tmp_path):
    return shutil.copytree(FIXTURES / "v2", tmp_path / "v2")


def test_a_run_of_both_formats_opens_and_goes_on_with_its_parts(v2):
    root = v2 / "mixed"
    for step in (1, 2, 3):
        assert_same(mc.load(root, step)["model"], make_v2.model_at(step).state_dict())
    assert_same(mc.load(root)["teacher"], make_v2.model_at(0, 1024).state_dict())
    assert len(parts := shared_parts(root)) == 2
    state = {"model": mc.FrozenBase(make_v2.model_at(50)), "teacher": make_v2.model_at(50, 1024)}
    with mc.Checkpointer(root, keep=1) as ckpt:
        assert ckpt.restore(state).step == 3
        ckpt.save(4, state)
    assert shared_parts(root) == parts
    assert_same(mc.load(root)["model"], make_v2.model_at(3).state_dict())


@pytest.mark.parametrize(("run", "key"), [("fingerprint", "model"), ("sharded", "other")])
def test_a_stored_fingerprint_knows_its_base_from_another(v2, run, key):
    model = make_v2.model_at(50)
    mc.load_into({key: mc.FrozenBase(model, store=False)}, v2 / run)
    assert_same(model.state_dict(), make_v2.model_at(1).state_dict())
    model[0].weight.data[5, 7] += 1
    with pytest.raises(mc.StateMismatch, match=r"0\.weight"):
        mc.load_into({key: mc.FrozenBase(model, store=False)}, v2 / run)


def test_a_sharded_base_opens_whole(v2):
    assert_same(mc.load(v2 / "sharded", keys=["model"])["model"], make_v2.model_at(1).state_dict())


def test_shards_that_were_given_by_offset_open_whole(v2):
    whole, loaded = torch.arange(20.0).view(4, 5), mc.load(v2 / "shards")["model"]
    assert_same(loaded, {"flat": whole, "tied": whole, "held": -whole, "rank 0": 0, "rank 1": 1})


def interface(root):
    yield from exports_of(mc)
    for name in ("accelerate", "dcp", "deepspeed", "lightning", "torchft", "transformers"):
        yield from exports_of(import_module(f"mithril_ckpt.integrations.{name}"))
    for member in ("follow", "close"):
        yield from parameters_of(f"mithril_ckpt.Checkpointer.watch().{member}", getattr(Watch, member))
    for name, kind in (("Checkpointer.steps()[]", Step), ("Restored", mc.Restored)):
        yield from (f"mithril_ckpt.{name}.{field.name}" for field in dataclasses.fields(kind))
    with mc.Checkpointer(root) as ckpt:
        yield from (f"mithril_ckpt.Checkpointer.stats()[{key!r}]" for key in ckpt.stats())
    sources = "".join(path.read_text() for path in Path(mc.__file__).parent.rglob("*.py"))
    yield from {f"${name}" for name in re.findall(r'"(MITHRIL_[A-Z_]+)"', sources)}
    main = typer.main.get_command(app)
    for name, command in {"mithril": main, **{f"mithril {n}": c for n, c in main.commands.items()}}.items():
        yield name
        for option in command.params:
            yield from (f"{name} {flag}" for flag in (*option.opts, *option.secondary_opts))


def test_the_public_interface_is_the_pinned_one(tmp_path):
    """Lines may be added to api.txt, and never removed."""
    pinned = [line for line in PINNED.read_text().splitlines() if not line.startswith(APART)]
    assert meaning(interface(tmp_path)) == meaning(pinned)
