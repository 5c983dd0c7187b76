"""Steps with NaN or infinity: the mark, the warning, what is kept, and the way back."""

import math
import warnings

import pytest
import torch

import mithril_ckpt as mc
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.world.roster import Roster
from tests.support.agents import eventually
from tests.support.commands import mithril, mithril_json
from tests.support.runs import NEVER, close_run, committed, flip_bit, local_folder, open_run, piece_folder

pytestmark = pytest.mark.filterwarnings("ignore:.*NaN or infinity")


def state_at(step, *, bad=False):
    weight = torch.nn.Parameter(torch.full((300,), float(step)))
    weight.data[7] = math.nan if bad else step
    return {"own": mc.PerRank(torch.nn.ParameterDict({"weight": weight}))}


def save(ckpt, steps, *, bad=False):
    for step in steps:
        ckpt.save(step, state_at(step, bad=bad)).wait()


def restore(ckpt, *args, **options):
    restored = ckpt.restore(state := state_at(0), *args, **options)
    weight = state["own"].value["weight"]
    assert weight[0] == restored.step and (weight.isfinite().all() or not restored.healthy)
    return restored


def warnings_of(call, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*args, **options)
    return [str(one.message) for one in caught]


@pytest.mark.parametrize("slots", [1, 2, 3])
@pytest.mark.parametrize("has_disk", [False, True])
def test_the_last_healthy_step_reaches_the_root_and_outlasts_any_number_of_bad_ones(
    tmp_path, slots, has_disk
):
    root, disk = tmp_path / "run", tmp_path / "disk" if has_disk else None
    with mc.Checkpointer(root, local_dir=disk, remote_every=5, keep=1, slots=slots) as ckpt:
        save(ckpt, range(1, 8))
        (told,) = warnings_of(save, ckpt, range(8, 21), bad=True)
        assert "step 8 (epoch 1) has NaN or infinity in state['own']['weight'] on rank 0" in told
        assert [step.step for step in ckpt.steps() if step.healthy] == [7]
        if disk:
            eventually(lambda: committed(local_folder(disk)) == [7, 20])
    assert committed(root) == [7, 20]
    with mc.Checkpointer(root) as ckpt:
        assert restore(ckpt, healthy=True).step == 7


def test_a_restore_says_what_it_passes_over_and_what_it_takes(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        assert ckpt.restore(state_at(0), healthy=True) is None
        save(ckpt, [1, 2])
        assert warnings_of(restore, ckpt, healthy=True) == []
        save(ckpt, [3, 4], bad=True)
        with pytest.warns(match=r"step 4 .* NaN or infinity in .*weight.* newest healthy one is step 2"):
            assert not restore(ckpt).healthy
        with pytest.raises(mc.StepNotFound, match=r"step 3 .* healthy=True refuses it"):
            restore(ckpt, 3, healthy=True)
        with pytest.raises(mc.InvalidArgument, match="healthy must be True or False"):
            restore(ckpt, healthy="yes")
        with pytest.warns(match=r"went back to step 2 .* up to 4, have NaN or infinity: step 3 in"):
            assert restore(ckpt, healthy=True).healthy
        assert len(warnings_of(save, ckpt, [3], bad=True)) == 1  # The same batch again.
        restore(ckpt, healthy=True)
        save(ckpt, [3])
        assert [(step.step, step.healthy) for step in ckpt.steps()][-2:] == [(2, True), (3, True)]
        assert len(warnings_of(save, ckpt, [4, 5], bad=True)) == 1
    with pytest.warns(match="step 5 .* has NaN"):
        mc.load(tmp_path)
    with pytest.warns(match="newest healthy one is step 3"):
        mithril("export", tmp_path, tmp_path / "out.pt", "--format", "torch")


def test_a_run_with_no_healthy_step_is_not_taken_for_a_new_one(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        save(ckpt, [1, 2], bad=True)
        with pytest.raises(mc.StepNotFound, match="No step within reach is healthy"):
            restore(ckpt, healthy=True)


def test_a_damaged_healthy_step_gives_way_to_an_older_one(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        save(ckpt, [1, 2])
        save(ckpt, [3], bad=True)
    flip_bit(piece_folder(tmp_path, 2) / "c" / "0")
    with mc.Checkpointer(tmp_path) as ckpt, pytest.warns(match="restored the older step 1"):
        assert restore(ckpt, healthy=True).step == 1


def test_a_step_that_was_restored_from_memory_is_stored_if_the_next_is_bad(tmp_path):
    with mc.Checkpointer(tmp_path, remote_every=NEVER) as ckpt:
        save(ckpt, [1, 2, 3])
        restore(ckpt)
        assert committed(tmp_path) == []
        save(ckpt, range(4, 10), bad=True)
    assert committed(tmp_path) == [3, 9]


def test_a_bad_step_is_never_the_best_and_the_commands_show_it(tmp_path):
    with mc.Checkpointer(tmp_path, keep=None, keep_best=mc.Best("loss")) as ckpt:
        for step, loss in {1: 2.0, 2: 3.0, 3: 4.0, 4: 1.0, 5: 1.0}.items():
            ckpt.save(step, state_at(step, bad=step > 3), metrics={"loss": loss}).wait()
        assert "since step 4 (epoch 1), the steps have NaN" in mithril("status", tmp_path)
    mithril("gc", tmp_path, "--keep", 1, "--delete")
    listed = mithril_json("ls", tmp_path)
    assert [(s["step"], s["healthy"], s["best"]) for s in listed] == [
        (1, True, True),
        (3, True, False),
        (5, False, False),
    ]
    assert listed[-1]["not_finite"] == "state['own']['weight'] on rank 0"
    assert "not finite" in mithril("ls", tmp_path).splitlines()[-1]


def _train_into_nan(me):
    save(me.ckpt, [1, 2, 3])
    return warnings_of(save, me.ckpt, range(4, 10), bad=torch.distributed.get_rank() == 1)


def _go_back(me):
    return restore(me.ckpt, healthy=True).step


def test_one_ranks_nan_marks_the_step_on_every_node(launch, tmp_path):
    root, disk = tmp_path / "run", tmp_path / "disk"
    ranks = launch.job(["a", "b"])
    ranks.call(open_run, root, local_dir=disk, remote_every=NEVER, keep=2)
    for (told,) in ranks.call(_train_into_nan):
        assert "step 4" in told and "on rank 1" in told
    eventually(lambda: committed(root) == [3])
    for node in disk.iterdir():
        eventually(lambda node=node: committed(local_folder(node)) == [3, 8, 9])
    assert ranks.call(_go_back) == [3, 3]
    ranks.call(close_run)


def test_a_bad_step_that_retention_takes_during_a_listing_does_not_pass_for_healthy(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        save(ckpt, [1])
        save(ckpt, [2, 3], bad=True)
    catalog = Catalog.survey(Sources(root := Root.at(tmp_path)))
    root.uncommit(root.committed()[1])
    assert [(step.step, step.healthy) for step in catalog.steps(catalog.restorable())] == [
        (1, True),
        (3, False),
    ]


def test_a_step_that_was_restored_from_the_disk_is_stored_if_the_next_is_bad(tmp_path):
    root = tmp_path / "run"
    with mc.Checkpointer(root, local_dir=tmp_path / "disk", keep_local=8, remote_every=NEVER) as ckpt:
        save(ckpt, range(1, 9))
        assert restore(ckpt, 2).bytes_by_tier.keys() == {"local"}
        save(ckpt, [3, 4], bad=True)
    assert committed(root) == [2, 4]


def test_a_disk_does_not_take_a_superseded_step_for_the_last_healthy_one(tmp_path):
    disk = tmp_path / "disk"
    with mc.Checkpointer(tmp_path / "run", local_dir=disk, keep_local=4) as ckpt:
        save(ckpt, range(1, 5))
        restore(ckpt, 2)
        save(ckpt, [5], bad=True)
    with mc.Checkpointer(tmp_path / "run", local_dir=disk, keep_local=4) as ckpt:
        restore(ckpt)
        save(ckpt, range(6, 12), bad=True)
    assert committed(local_folder(disk)) == [2, 8, 9, 10, 11]


def test_beside_an_earlier_releases_agent_a_nan_is_still_warned_of(tmp_path, monkeypatch):
    """The agent is this release's, and the roster only says otherwise."""
    monkeypatch.setattr(Roster, "of", lambda nodes, secret: Roster(nodes, secret, dated="old"))
    with mc.Checkpointer(tmp_path) as ckpt:
        (told,) = warnings_of(save, ckpt, [1, 2], bad=True)
        assert "['weight'] has NaN or infinity. Marking its steps needs a newer agent" in told
    with mc.Checkpointer(tmp_path, keep_best=mc.Best("loss")) as ckpt:
        ckpt.restore(state_at(0))
        with pytest.raises(mc.InvalidArgument, match="keep_best needs a newer agent"):
            save(ckpt, [3])
