"""An export holds one rank's private values. It says so, and an import gives them to that rank alone."""

import random
from contextlib import closing

import pytest
import torch
import torch.distributed as dist

import mithril_ckpt as mc
from tests.support.commands import mithril, save_once
from tests.support.processes import Launcher

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
PRIVATE = "'marked', 'rng', 'loss', 'loader/seen', 'sums/own', 'optim/state/0/momentum_buffer' differed"


class Loader:
    def __init__(self, seen):
        self.seen = seen

    def state_dict(self):
        return {"seen": self.seen, "size": 9}

    def load_state_dict(self, state):
        assert state["size"] == 9
        self.seen = state["seen"]


def state_of(number, common):
    random.seed(number)
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([weight], lr=0, momentum=0.5)
    if number < 10:
        weight.grad = torch.full((2,), float(number))
        optimizer.step()
    return {
        "marked": mc.PerRank(torch.tensor([number])),
        "rng": mc.RNG(),
        "loss": number,
        "loader": Loader(number),
        "sums": {"own": torch.tensor([number]), "common": torch.tensor([common])},
        "optim": optimizer,
        "epoch": common,
    }


def _save(me, root):
    save_once(root, state_of(1 + dist.get_rank(), 7))


def _restore(me, root):
    state = state_of(10 + dist.get_rank(), 0)
    mc.load_into(state, root)
    drawn = next(n for n in (1, 2, 10, 11) if random.getstate() == random.Random(n).getstate())
    own = [
        state["marked"].value.item(),
        drawn,
        state["loss"],
        state["loader"].seen,
        state["sums"]["own"].item(),
    ]
    momenta = [one["momentum_buffer"][0].item() for one in state["optim"].state.values()]
    return own, momenta, [state["sums"]["common"].item(), state["epoch"]]


def _restore_sums(me, root):
    sums = state_of(10 + dist.get_rank(), 0)["sums"]
    mc.load_into({"model": sums}, root)
    return sums["own"].item(), sums["common"].item()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("per-rank") / "run"
    with closing(Launcher()) as launcher:
        job = launcher.job("aa")
        job.call(_save, root)
        yield root, job


@pytest.mark.parametrize("kind", ["torch", "dcp"])
def test_after_export_and_import_only_rank_0_has_rank_0s_values(tmp_path, saved, kind):
    root, job = saved
    with pytest.warns(mc.CheckpointWarning, match=f"^{PRIVATE}"):
        mithril("export", root, tmp_path / "out", "--format", kind)
    mithril("import", tmp_path / "out", tmp_path / "run", "--trust-pickle")
    job[1].warnings.clear()
    assert job.call(_restore, tmp_path / "run") == [([1] * 5, [1], [7, 7]), ([11] * 5, [], [7, 7])]
    assert all(key in str(job[1].warnings) for key in ("marked", "rng", "loss", "loader", "own", "optim"))


@pytest.mark.parametrize("kind", ["safetensors", "torch", "dcp"])
def test_one_key_keeps_its_note_too(tmp_path, saved, kind):
    root, job = saved
    with pytest.warns(mc.CheckpointWarning, match="^'sums/own' differed"):
        mithril("export", root, tmp_path / "out", "--format", kind, "--key", "sums", "--max-shard-size", 8)
    mithril("import", tmp_path / "out", tmp_path / "run", "--trust-pickle")
    assert job.call(_restore_sums, tmp_path / "run") == [(1, 7), (11, 7)]


@pytest.mark.parametrize("kind", ["safetensors", "zarr"])
def test_formats_of_tensors_name_all_that_they_leave_out(tmp_path, saved, kind):
    with pytest.warns(mc.CheckpointWarning) as caught:
        mithril("export", saved[0], tmp_path / "out", "--format", kind)
    private, plain = (str(warning.message) for warning in caught)
    assert private.startswith(PRIVATE)
    assert plain.startswith("'rng', 'loss', 'loader/seen', 'loader/size',") and "only tensors" in plain


def test_open_zarr_names_the_tensors_that_are_one_ranks(saved):
    with pytest.warns(
        mc.CheckpointWarning, match="^'marked', 'sums/own', 'optim/state/0/momentum_buffer' dif"
    ):
        assert mc.open_zarr(saved[0])["sums/own"][0] == 1
