"""The keywords of `restore` through the adapters: one tiny run, started again with changes to its script."""

import sys

import pytest
import torch

import mithril_ckpt as mc
from tests.integrations.test_metrics import weights_at
from tests.recipes.jobs import only_when_long

TOTAL = 20  # The Trainer's max_steps, over which its rate falls to zero.


class Lightning:
    module = "tests.integrations.long_fits"

    def __init__(self, zygote, folder, kind):
        self._fit, self._kind = zygote.launcher(self.module, "fit"), kind
        self.root = folder / "run"

    def run(self, steps, *, nan_at=None, lr=0.01, decay=0.1, new_layer=False, bf16=False, **options):
        model = {"nan_at": nan_at, "lr": lr, "decay": decay, "new_layer": new_layer}
        trainer = {"precision": "bf16-true" if bf16 else None, "limit_val_batches": 0}
        (outcome,) = self._fit(1, self.root, steps, kind=self._kind, model=model, trainer=trainer, **options)
        if self._kind == "WithLoadHook" and outcome["restored"]:
            assert outcome["hook_saw"] == outcome["restored"].step
        outcome["warnings"] = [text for text in outcome["warnings"] if "histogram" not in text]
        return outcome

    def schedule(self, step):
        return 0.5 ** (step - 1)


class Transformers:
    module = "tests.integrations.long_trainings"

    def __init__(self, zygote, folder):
        self._train, self._folder = zygote.launcher(self.module, "train"), folder
        self.root = folder / "run"

    def run(self, steps, *, nan_at=None, lr=0.01, decay=0.1, new_layer=False, bf16=False, **options):
        names = options.keys() & {"resume_from", "healthy", "strict", "cast", "hyperparameters"}
        return self._train(
            1,
            self._folder,
            steps,
            model={"nan_at": nan_at, "new_layer": new_layer},
            dtype=torch.bfloat16 if bf16 else None,
            args={"learning_rate": lr, "weight_decay": decay},
            adapter={name: options.pop(name) for name in names},
            **options,
        )[0]

    def schedule(self, step):
        return 1 - (step - 1) / TOTAL


@pytest.fixture(
    params=["Model", pytest.param("WithLoadHook", marks=[pytest.mark.long, only_when_long]), "Trainer"]
)
def script(request, zygote, tmp_path):
    if request.param == "Trainer":
        return Transformers(zygote, tmp_path)
    return Lightning(zygote, tmp_path, request.param)


def said(outcome, words):
    return sum(words in text for text in outcome["warnings"])


def _follow(module, root):
    model = sys.modules[module].Model()
    steps = [(one.step, one.healthy, "loss" in one.metrics) for one in mc.follow({"model": model}, root)]
    return {"steps": steps, "weights": model.weights()}


def test_a_run_goes_back_past_nan_and_into_its_window_and_is_followed(script, zygote, tmp_path):
    window = {"local_dir": tmp_path / "disk", "keep_local": 8, "keep": 1, "remote_every": 1000}
    spoilt = script.run(7, nan_at=5, **window)
    assert said(spoilt, "NaN or infinity") == 1
    with mc.Checkpointer(script.root, **window) as ckpt:
        assert [step.healthy for step in ckpt.steps()] == [True] * 4 + [False] * 3

    mended = script.run(7, healthy=True, **window)
    assert mended["restored"].step == 4 and said(mended, "the newest healthy one")

    again = script.run(7, resume_from=2, healthy=True, **window)
    assert (again["restored"].step, again["weights"]) == (2, mended["weights"])
    assert again["restored"].bytes_by_tier["local"] > 0 and again["warnings"] == []

    (followed,) = zygote.launcher(__name__, "_follow")(1, script.module, script.root)
    assert (followed["steps"], followed["weights"]) == ([(7, True, True)], again["weights"])


def test_a_changed_script_goes_on_in_the_same_run(script):
    def settings(outcome, step, lr, decay):
        return outcome["settings"][step] == pytest.approx((lr * script.schedule(step), decay))

    script.run(2)
    overridden = script.run(3, lr=0.04, decay=0.2)
    assert settings(overridden, 3, 0.01, 0.1) and said(overridden, "hyperparameters=") == 1

    live = script.run(5, lr=0.04, decay=0.2, hyperparameters="live")
    assert settings(live, 4, 0.04, 0.2) and settings(live, 5, 0.04, 0.2)

    unchanged = script.run(6, lr=0.04, decay=0.2)
    assert settings(unchanged, 6, 0.04, 0.2) and unchanged["warnings"] == []

    grown = script.run(8, lr=0.04, decay=0.2, new_layer=True, strict=False)
    assert grown["first_weights"] == unchanged["weights"] and settings(grown, 8, 0.04, 0.2)
    assert said(grown, "extra.weight") == 1 and "model['extra.weight']" in grown["restored"].skipped

    halved = script.run(9, lr=0.04, decay=0.2, new_layer=True, bf16=True, cast=True)
    rounded = {
        key: torch.tensor(value).bfloat16().double().tolist() for key, value in grown["weights"].items()
    }
    assert (halved["first_weights"], halved["warnings"]) == (rounded, [])


@pytest.mark.long
@only_when_long
def test_the_options_hold_where_a_hooks_edit_has_lightning_load(zygote, tmp_path):
    script = Lightning(zygote, tmp_path, "Editing")
    script.run(2)
    live = script.run(3, lr=0.04, decay=0.2, hyperparameters="live")
    assert live["settings"][3] == pytest.approx((0.04 * script.schedule(3), 0.2))
    grown = script.run(4, lr=0.04, decay=0.2, new_layer=True, strict=False)
    assert grown["first_weights"] == live["weights"] | {"0.bias": [0.0] * 8}
    assert said(grown, '"extra.weight", "extra.bias"') == 1


def test_a_new_layer_reaches_the_average_that_a_callback_loads(zygote, tmp_path):
    script = Lightning(zygote, tmp_path, "Averaged")
    script.run(2)
    grown = script.run(3, new_layer=True, strict=False)
    assert (grown["restored"].step, len(grown["warnings"])) == (2, 2)
    assert said(grown, 'AveragedModel: Missing key(s) in state_dict: "module.extra.weight"') == 1


@pytest.mark.long
@only_when_long
def test_a_changed_model_starts_the_trainers_best_anew(zygote, tmp_path):
    train = zygote.launcher(Transformers.module, "train")
    args = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
    assert train(1, tmp_path, 4, args=args)[0]["best"] == 4
    (grown,) = train(1, tmp_path, 6, args=args, model={"new_layer": True}, adapter={"strict": False})
    assert grown["best"] == 6 and said(grown, "stays under the pin 'best-4'") == 1
    assert grown["weights_at_begin"] == weights_at(tmp_path / "run", "best-4")


def _build(**options):
    sys.modules["mithril_ckpt.integrations.lightning"].MithrilCheckpoint("unused", **options)


@pytest.mark.parametrize("options", [{"hyperparameters": "script"}, {"healthy": "yes"}])
def test_a_bad_option_is_refused_before_there_is_anything_to_resume(zygote, options):
    zygote.load(Lightning.module)
    with pytest.raises(mc.InvalidArgument, match=f"{next(iter(options))} must be"):
        zygote.launcher(__name__, "_build")(1, **options)
