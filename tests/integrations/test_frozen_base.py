"""The adapters' `frozen_base` option, and what a LoRA fine-tune stores through them."""

import signal

import pytest

import mithril_ckpt as mc

KILLED = [-signal.SIGKILL]
BASE_BYTES = 4_200_000  # A little less than it has.


@pytest.fixture
def train(zygote):
    return zygote.launcher("tests.integrations.lora_runs", "train")


@pytest.fixture
def fit(zygote):
    return zygote.launcher("tests.integrations.lora_runs", "fit")


def bytes_in(folder, pattern="**/*"):
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())


def check_stored(run, frozen_base):
    """Gives the bytes of the last step's own files."""
    own = [bytes_in(run, f"*/*-s{step}/**/*") for step in (1, 2, 3, 4)]
    assert all(0 < one < BASE_BYTES / 8 for one in own)
    assert (bytes_in(run) - sum(own)) // BASE_BYTES == (frozen_base != "fingerprint")
    return own[-1]


def test_a_killed_trainer_resumes_exactly_and_stores_no_more_than_the_stock_one(train, tmp_path):
    (stock,) = train(1, tmp_path, stock=True)
    for frozen_base, options in ((False, {}), (True, {"slots": 1}), ("fingerprint", {"parity_group": 3})):
        folder, options = tmp_path / str(frozen_base), {"frozen_base": frozen_base, **options}
        assert train(1, folder, kill_after=2, **options) == KILLED
        (resumed,) = train(1, folder, base=int(frozen_base != "fingerprint"), **options)
        assert (resumed["restored"], resumed["end"]) == (2, stock["end"])
        assert check_stored(folder / "run", frozen_base) <= bytes_in(tmp_path / "out/checkpoint-4")
    with pytest.raises(mc.StateMismatch, match=r"wte.weight'\] differs from the frozen base"):
        train(1, folder, base=1)


def test_a_killed_fit_resumes_exactly_and_no_hook_lets_a_wrong_base_in(fit, tmp_path):
    (stock,) = fit(1, tmp_path, stock=True)
    passed_on = {"slots": 1, "parity_group": 3}
    for frozen_base, kind in ((False, "Tuning"), (True, "Tuning"), ("fingerprint", "Hooked")):
        folder = tmp_path / str(frozen_base)
        options = {"frozen_base": frozen_base, "kind": kind, **passed_on}
        assert fit(1, folder, kill_after=2, **options) == KILLED
        (resumed,) = fit(1, folder, base=int(frozen_base != "fingerprint"), **options)
        assert (resumed["restored"], resumed["end"]) == (2, stock["end"])
        assert resumed["options"] == [{"keep": None, **passed_on}]
        check_stored(folder / "run", frozen_base)
    assert fit(1, folder, kind="Editing")[0]["end"] == stock["end"]
    for kind in ("Tuning", "Hooked", "Editing"):
        with pytest.raises(mc.StateMismatch, match=r"wte.weight'\] differs from the frozen base"):
            fit(1, folder, base=1, kind=kind)


def test_a_bad_value_is_refused(train, fit, tmp_path):
    for launch, value in ((train, 1), (train, None), (fit, "false")):
        with pytest.raises(
            mc.InvalidArgument, match=f"must be False, True .* 'fingerprint' .* not {value!r}"
        ):
            launch(1, tmp_path, frozen_base=value)
