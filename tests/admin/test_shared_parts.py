"""The commands, on runs whose steps have shared parts."""

import json
import shutil
import warnings
from types import SimpleNamespace

import pytest
import torch

import mithril_ckpt as mc
from mithril_ckpt.admin import gc
from mithril_ckpt.storage.disk import DiskStore
from mithril_ckpt.storage.store import temporary_key
from mithril_ckpt.tiers import notices
from tests.faults.stepped_job import SteppedJob
from tests.support.agents import agent_of, eventually
from tests.support.commands import attempt, files_in, flip_bit, mithril, mithril_json
from tests.support.runs import NEVER, damage_slots

NOW = ("--delete", "--grace", 0)
BASE_BYTES = 1 << 20


def state_at(step, base=1, declared=False):
    """With `base` 0, everything trains, and the step has format 1."""
    weights = torch.nn.Parameter(torch.arange(BASE_BYTES / 4) + base, requires_grad=not base)
    model = torch.nn.ParameterDict({"base": weights, "head": torch.full((100,), float(step))})
    return {"model": mc.FrozenBase(model) if declared else model, "step": step}


def save(root, bases, first=1, **options):
    """A step for each of `bases`."""
    with mc.Checkpointer(root, **{"keep": None, **options}) as ckpt:
        for step, base in enumerate(bases, first):
            ckpt.save(step, state_at(step, base)).wait("remote")


def assert_loads(root, step, base=1):
    loaded = mc.load(root, step)["model"]
    assert all(torch.equal(loaded[name], value) for name, value in state_at(step, base)["model"].items())


def part_of(root, step):
    (use,) = root.glob(f"snapshots/*-s{step}/rank-0/uses-*")
    return root / "shared" / use.name.removeprefix("uses-")


def put(*files):
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("x")


def verdict(*args):
    outcome = attempt("verify", *args, "--json")
    report = json.loads(outcome.out)
    assert outcome.status == (not report["ok"])
    report["bad"] = [(copy["step"], copy["tier"]) for copy in report["copies"] if copy["status"] != "ok"]
    report["parts"] = [
        (p["tier"], [s["step"] for s in p["steps"]], p["marked"]) for p in report["damaged_parts"]
    ]
    return report


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixed") / "run"
    save(root, [0, 1, 1])
    with mc.Checkpointer(root, keep=None) as ckpt:
        ckpt.restore(state_at(0))
        ckpt.save(4, state_at(4, 2))
    return root


@pytest.fixture
def root(mixed, tmp_path):
    """Step 1 has format 1. Steps 2 and 3 share a part, and step 4, of a second epoch, has another."""
    return shutil.copytree(mixed, tmp_path / "run")


def test_ls_and_inspect_say_how_much_is_shared(root):
    steps = mithril_json("ls", root, "--all")
    assert [step["shared_bytes"] for step in steps] == [0, BASE_BYTES, BASE_BYTES, BASE_BYTES]
    assert all(BASE_BYTES < step["bytes"] < 1.05 * BASE_BYTES for step in steps)
    heading, first, second = (row.split() for row in mithril("ls", root).splitlines()[:3])
    assert heading[-3:] == ["size", "shared", "pins"] and (first.count("MB"), second.count("MB")) == (1, 2)
    for step, shared in ((1, False), (2, True)):
        found = mithril_json("inspect", root, "--step", step)
        assert {t["name"]: t["shared"] for t in found["tensors"]} == {
            "model/base": shared,
            "model/head": False,
        }
        assert found["shared_bytes"] == shared * BASE_BYTES
        assert ("of which 1.0 MB in shared parts" in mithril("inspect", root, "--step", step)) == shared


def test_verify_reads_a_part_once_and_leaves_a_sound_run_as_it_is(root, monkeypatch):
    before, stream, read = files_in(root), DiskStore.stream, []
    monkeypatch.setattr(
        DiskStore, "stream", lambda self, key, *args: read.append(key) or stream(self, key, *args)
    )
    report = verdict(root)
    assert report["ok"] and [copy["shared_bytes"] for copy in report["copies"]] == [0, *[BASE_BYTES] * 3]
    assert sorted(read) == sorted(key for key in before if "/c/" in key) and files_in(root) == before


def test_verify_names_damage_to_any_file_that_sharing_adds(root):
    part, piece = part_of(root, 2), root / "snapshots/e1-g0-s2/rank-0"
    due = {
        part / "c/0": [2, 3],
        part / "zarr.json": [2, 3],
        piece / f"uses-{part.name}": [2],
        piece / "zarr.json": [2],
        root / "shared/zarr.json": [],
    }
    for file, steps in due.items():
        good = file.read_bytes()
        for damage in (lambda f: flip_bit(f, 2), lambda f: flip_bit(f, -9), lambda f: f.write_text(""), None):
            damage(file) if damage else file.unlink()
            report = verdict(root)
            assert not report["ok"] and report["bad"] == [(step, "remote") for step in steps], file
            assert report["parts"] == [("remote", [2, 3], True)] * (part in file.parents)
            assert (part / "damaged").exists() == (part in file.parents)
            (part / "damaged").unlink(missing_ok=True)
            file.write_bytes(good)
    assert verdict(root)["ok"]


def test_a_check_of_one_step_names_the_others_and_needs_no_right_to_write(root, monkeypatch):
    def refuse(*_):
        raise mc.StorageError("Read-only file system")

    flip_bit(part_of(root, 2) / "c/0")
    monkeypatch.setattr(DiskStore, "put", refuse)
    report = verdict(root, "--step", 2)
    assert (report["bad"], report["parts"]) == ([(2, "remote")], [("remote", [2, 3], False)])
    assert "need it: 2 (epoch 1), 3 (epoch 1). It could not be marked" in attempt("verify", root).out


@pytest.mark.parametrize("declared", [False, True])
def test_verify_finds_a_damaged_part_in_memory(tmp_path, declared):
    with mc.Checkpointer(tmp_path, slots=3) as ckpt:
        model = state_at(0, declared=declared)
        for step in (1, 2):
            ckpt.save(step, model).wait("remote")
        assert verdict(tmp_path)["ok"]
        assert damage_slots(agent_of().pid, BASE_BYTES // 2)
        report = verdict(tmp_path)
        assert report["bad"] == [(1, "memory"), (2, "memory")] and not list(tmp_path.glob("shared/*/damaged"))
        assert [steps for _, steps, _ in report["parts"]] == ([[1, 2]] if declared else [[1], [2]])
        damage_slots(agent_of().pid, BASE_BYTES // 2)


def test_a_marked_part_is_mended_by_a_save_a_flush_or_a_pin(tmp_path):
    root, local = tmp_path / "run", tmp_path / "nvme"

    def spoil(*args):
        flip_bit(part_of(root, 1) / "c/0")
        assert [tier for tier, _, marked in verdict(root, *args)["parts"] if marked] == ["remote"]

    with mc.Checkpointer(root, local_dir=local, keep=1, keep_every=1) as ckpt:
        for step in range(1, 6):
            ckpt.save(step, state_at(step)).wait("remote")
        spoil()
        assert mithril_json("flush", root)["copied"] and verdict(root)["ok"]
        spoil()
        assert mithril_json("ls", root)[0]["tiers"] == ["remote"]
        mithril("pin", root, 1, "first")  # From a later step's copy of the part.
        assert verdict(root)["ok"]
        spoil()
        ckpt.save(6, state_at(6)).wait("remote")
        assert verdict(root)["ok"] and not list(root.glob("shared/*/damaged"))
    spoil()
    for command in (["flush", root], ["pin", root, 2, "second"], ["rollback", root, "--step", 2]):
        assert "no tier holds a good copy" in attempt(*command).err
    assert (part_of(root, 1) / "damaged").exists() and len(list(root.glob("pins/*/"))) == 1
    mithril("rollback", root, "--step", 2, "--local-dir", local)
    assert verdict(root, "--local-dir", local)["ok"]
    assert_loads(root, 2)


def test_flush_puts_back_a_lost_use(root):
    next(root.glob("snapshots/*-s4/rank-0/uses-*")).unlink()
    assert mithril_json("flush", root)["copied"] and verdict(root)["ok"]


def test_gc_takes_a_part_with_its_last_step_and_no_strangers_file(root):
    old, new, orphan = part_of(root, 2), part_of(root, 4), root / "shared" / ("a" * 64)
    strangers = [root / "shared/notes.txt", root / "shared/mine/c/0", old / "notes.txt", new / "c/x"]
    strangers += [root / "shared" / ("b" * 64), new / temporary_key("notes.txt")]
    temporary = [new / temporary_key("c/0"), root / temporary_key("shared/zarr.json")]
    put(*strangers, *temporary, orphan / "c/0", orphan / temporary_key("c/1"))
    before = files_in(root)
    report = mithril_json("gc", root)
    assert report["parts"] == [{"part": orphan.name, "files": 2}]
    assert {root / key for key in report["temporary"]} == {*temporary}
    assert f"Would delete shared/{old.name}" in mithril("gc", root, "--keep", 1) and files_in(root) == before

    mithril("pin", root, 3, "best")
    assert [part["part"] for part in mithril_json("gc", root, "--keep", 1, *NOW)["parts"]] == [orphan.name]
    mithril("unpin", root, "best")
    assert mithril_json("gc", root, "--keep", 1, "--keep-every", 3, *NOW)["parts"] == []
    assert_loads(root, 3)
    assert [part["part"] for part in mithril_json("gc", root, "--keep", 1, *NOW)["parts"]] == [old.name]
    left = {file for file in root.glob("shared/**/*") if file.is_file()}
    assert left == {*strangers, root / "shared/zarr.json", new / "zarr.json", new / "c/0"}
    assert "Nothing to delete" in mithril("gc", root) and verdict(root)["ok"]


def test_gc_spares_an_unfinished_step_while_its_part_grows(root, monkeypatch):
    part = root / "shared" / ("a" * 64)
    put(root / f"snapshots/e1-g0-s0/rank-0/uses-{part.name}", part / "c/0")
    with monkeypatch.context() as patch:
        patch.setattr(gc, "time", SimpleNamespace(sleep=lambda _: put(part / "c/1")))
        report = mithril_json("gc", root, "--delete")
    assert (report["unfinished"], report["parts"], len(report["spared_parts"])) == ([], [], 1)
    assert len(mithril_json("gc", root, *NOW)["parts"]) == 1 and not part.exists()


def test_gc_leaves_the_notice_of_a_delete_elsewhere_until_a_long_grace(root, monkeypatch):
    part = root / "shared" / ("a" * 64)
    put(part / "c/0", notice := part / f"retiring-{'0' * 16}/by-{'f' * 16}-1")
    assert "--grace 3600" in mithril("gc", root, *NOW) and notice.exists() and not (part / "c").exists()
    monkeypatch.setattr(notices, "LIFE_S", 0.05)
    assert mithril_json("gc", root, "--delete", "--grace", 0.05)["parts"] and not part.exists()


def test_retention_keeps_the_parts_of_pins_milestones_and_a_rollback(root):
    parts = {step: part_of(root, step) for step in (3, 4)}
    mithril("pin", root, 4, "best")
    mithril("rollback", root, "--step", 3)
    with mc.Checkpointer(root, keep=1, keep_every=3) as ckpt:
        assert ckpt.restore(state_at(0)).step == 3
        ckpt.save(5, state_at(5, 3))
    assert all(part.exists() for part in parts.values()) and verdict(root)["ok"]
    assert_loads(root, 3), assert_loads(root, 5, 3)
    mithril("unpin", root, "best")
    with mc.Checkpointer(root, keep=1) as ckpt:
        ckpt.restore(state_at(0))
        ckpt.save(7, {"step": 7})
    assert [file.name for file in root.glob("shared/*")] == ["zarr.json"]


def test_a_local_disk_keeps_nothing_of_a_part_that_does_not_fit(tmp_path, small_disk):
    with (
        pytest.warns(mc.CheckpointWarning, match="full|room"),
        mc.Checkpointer(tmp_path / "run", local_dir=small_disk, keep=2) as ckpt,
    ):
        large = torch.nn.Parameter(torch.ones(BASE_BYTES), False)
        ckpt.save(1, state_at(1) | {"large": large}).wait("remote")  # Its first part fits.
        eventually(lambda: not list(small_disk.glob("*/shared/*/*")))
        for step in range(2, 6):  # There is room for two such parts, and not for three.
            handle = ckpt.save(step, {f"model {step}": state_at(step, step)["model"]})
            handle.wait("local"), handle.wait("remote")  # A step that awaits its upload cannot go.
    assert verdict(tmp_path / "run", "--local-dir", small_disk)["ok"]
    assert 1 <= len(list(small_disk.glob("*/shared/*/c"))) <= 2


def test_a_run_that_trains_everything_stores_format_1(tmp_path):
    save(tmp_path / "run", [0, 0], local_dir=tmp_path / "nvme", keep=1)
    files = files_in(tmp_path)
    assert not [key for key in files if "shared" in key or "uses" in key]
    assert not [key for key, data in files.items() if key.endswith("json") and b'"version":2' in data]
    assert "shared" not in mithril("ls", tmp_path / "run")


def test_stock_zarr_walks_the_root_and_reads_a_part(root):
    zarr = pytest.importorskip("zarr")
    put(part_of(root, 4) / "damaged")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        members = dict(zarr.open_group(root, mode="r").members(max_depth=None))
    shared = members["snapshots/e1-g0-s2/rank-0"].attrs["mithril"]["record"]["shared"]
    assert shared == [part_of(root, 2).name]
    assert members[f"shared/{shared[0]}"][:].tobytes() == state_at(2)["model"]["base"].numpy().tobytes()


def test_inspect_finds_the_part_of_a_tensor_that_another_rank_stored(tmp_path):
    job = SteppedJob(tmp_path, {}, shares=True)
    job.start()
    job.save(1, ["remote"])
    tensors = mithril_json("inspect", tmp_path / "run")["tensors"]
    assert {tensor["name"] for tensor in tensors if tensor["shared"]} == {"base/a", "base/b"}


def _save_beside_another_node(me, root, local_dir):
    with mc.Checkpointer(root, local_dir=local_dir, keep=1, local_every=1, remote_every=NEVER) as ckpt:
        for step, base in enumerate([1, 1, 2, 2, 2], 1):
            ckpt.save(step, {"mine": mc.PerRank(state_at(step, base)["model"]["base"])}).wait("local")


def test_nodes_share_a_local_folder_and_its_parts(tmp_path, launch):
    root, local = tmp_path / "run", tmp_path / "nvme"
    launch.job("ab").call(_save_beside_another_node, root, local)
    report = verdict(root, "--local-dir", local)
    assert report["ok"] and {copy["shared_bytes"] for copy in report["copies"]} == {2 * BASE_BYTES}
    for folder in (root, *local.iterdir()):
        assert {part.parent for part in folder.glob("shared/*/*")} == {part_of(folder, 5)}
