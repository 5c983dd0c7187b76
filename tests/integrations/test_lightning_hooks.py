"""An epoch has two batches, and the reshaping starts after the first epoch."""

import pytest

import mithril_ckpt as mc
from mithril_ckpt.convert.open_step import open_step
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.tiers.root import Root
from tests.support.runs import flip_bit, piece_folder


@pytest.fixture
def fit(zygote):
    launch = zygote.launcher("tests.integrations.lightning_reshaping", "fit")
    return lambda *args, **kwargs: launch(1, *args, **kwargs)[0]


@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        ("Finetuned", None),
        ("Pruned", None),
        ("PrunedWithMasks", None),
        ("GroupPutBack", None),
        ("Growing", None),
        ("Halving", None),
        ("Phased", None),
        ("Hooked", "64-true"),
        ("LateBuffer", "bf16-true"),
        ("Masters", "bf16-true"),
        ("WithLoadHook Masters", "bf16-true"),
        ("EightBit", None),
        ("WithLoadHook EightBit", None),
        ("Qlora", None),
        ("WithLoadHook Qlora", None),
    ],
)
def test_a_fit_that_hooks_reshape_resumes_exactly(fit, tmp_path, kind, precision):
    for steps in (2, 5, -1):
        resumed = fit(kind, root=tmp_path / "run", steps=steps, precision=precision)
    assert resumed["restored"].step == 5 and resumed["warnings"] == []
    assert not Root.at(tmp_path / "run", None).claim_of(3).rollback
    assert resumed["end"] == fit(kind, precision=precision)["end"]


@pytest.mark.parametrize("kind", ["Renamed", "Halved", "FreshHead", "NewRate", "NewOptimizer", "NewBuffer"])
def test_a_load_hooks_edit_has_the_effect_that_it_has_on_lightnings_file(fit, tmp_path, kind):
    fit("Plain", stock_file=tmp_path / "stock.ckpt", steps=4)
    fit("Plain", root=tmp_path / "run", steps=4)
    resumed = fit(kind, root=tmp_path / "run", ckpt_path=tmp_path / "no longer there")
    assert resumed["end"] == fit(kind, ckpt_path=tmp_path / "stock.ckpt")["end"]
    said = resumed["warnings"]
    assert ["['added'] is not in" in text for text in said] == [True] * (kind == "NewBuffer"), said


def test_a_module_that_no_hook_makes_fit_is_refused(fit, tmp_path):
    fit("Growing", root=tmp_path / "run", steps=3)
    for kind in ("Plain", "LateBuffer"):
        with pytest.raises(mc.StateMismatch, match=r"shifts\.0"):
            fit(kind, root=tmp_path / "run")


@pytest.mark.parametrize("kind", ["Plain", "Growing"])
def test_damage_to_the_optimizer_alone_falls_back_with_all_keys(fit, tmp_path, kind):
    first = fit(kind, root=tmp_path / "run")
    with open_step(Sources(Root.at(tmp_path / "run", None)), 8, None) as step:
        (box,) = step.saved.entry(0, ("optim", 0, "state", "head.weight", "exp_avg")).boxes
    flip_bit(piece_folder(tmp_path / "run", 8) / "c/0", box.position + 6000)
    assert mc.load(tmp_path / "run", 8, ["model", "lightning", "data"])
    again = fit(kind, root=tmp_path / "run")
    assert (again["restored"].step, again["end"]) == (7, first["end"])
    assert {"restored the older" in text for text in again["warnings"]} == {True}


def test_under_ddp_masks_come_back_and_an_unfreeze_is_warned_of(zygote, tmp_path):
    fit = zygote.launcher("tests.integrations.lightning_reshaping", "fit")
    fit(2, "Pruned", root=tmp_path / "pruned", steps=3)
    resumed, reference = fit(2, "Pruned", root=tmp_path / "pruned"), fit(2, "Pruned")
    assert (resumed[0]["restored"].step, resumed[0]["end"]) == (3, reference[0]["end"])
    (warning,) = fit(2, "Finetuned", root=tmp_path / "tuned")[0]["warnings"]
    assert warning.startswith("backbone.0.weight was frozen when DDP was set up")
