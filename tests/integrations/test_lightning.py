import signal

import pytest
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

import mithril_ckpt as mc
from mithril_ckpt.tiers.root import Root
from tests.support.frameworks import Preempt

KILLED = -signal.SIGKILL


@pytest.fixture
def fit(zygote):
    return zygote.launcher("tests.integrations.lightning_fits", "fit")


def ends(outcomes):
    return [outcome["end"] for outcome in outcomes]


# An epoch has 4 batches, so a kill after step 4 falls between two epochs.
@pytest.mark.parametrize(
    ("world", "features", "kills"),
    [
        (1, "often bar", (1, 4, 6)),
        (1, "stateful ema scaler compile", (3, 6, 8)),
        (1, "generator accumulate", (3,)),
        (1, "workers persistent", (2, 7)),
        (1, "stream stateful", (3, 5)),
        (2, "ema scaler", (6,)),
        (2, "stateful workers accumulate", (3,)),
        (2, "fsdp stateful", (6,)),
    ],
)
def test_a_killed_fit_ends_as_one_without_checkpoints(fit, tmp_path, world, features, kills):
    features = features.split()
    reference = fit(world, None, features)
    for step in kills:
        assert fit(world, tmp_path, features, kill_after=step) == [KILLED] * world
    resumed = fit(world, tmp_path, features)
    assert ends(resumed) == ends(reference)
    for rank in resumed:
        assert rank["restored"].step == kills[-1] and rank["restored"].bytes_by_tier["memory"] > 0
        assert rank["trained"] == 12 - kills[-1] * (2 if "accumulate" in features else 1)


def test_a_finished_fit_can_be_run_again_extended_and_rolled_back(fit, tmp_path):
    reference, options = fit(1, None, ["stateful"]), {"every_n_train_steps": 3, "keep": None, "overlap": True}
    fit(1, tmp_path, ["stateful"], epochs=2, **options)
    with mc.Checkpointer(tmp_path / "run") as ckpt:
        assert [step.step for step in ckpt.steps()] == [3, 6, 8]
    assert "net.0.weight" in mc.load(tmp_path / "run", keys=["model"])["model"]
    assert fit(1, tmp_path, ["stateful"], epochs=2, **options)[0]["trained"] == 0
    for resume_from, trained in ((None, 4), (3, 9)):
        (resumed,) = fit(1, tmp_path, ["stateful"], resume_from=resume_from, **options)
        assert (resumed["trained"], resumed["end"]) == (trained, reference[0]["end"])


def test_takes_over_from_a_lightning_file_and_survives_sigterm(fit, tmp_path):
    file = tmp_path / "stock.ckpt"
    fit(1, None, {"stock file": str(file)}, epochs=1)
    stopped = fit(
        1, tmp_path, [], ckpt_path=file, preempt=Preempt("on_train_batch_start", 5), remote_every=100
    )
    assert stopped == [143]
    assert mc.load(tmp_path / "run", keys=["lightning"])["lightning"]["checkpoint"]["global_step"] == 6
    (resumed,) = fit(1, tmp_path, [], ckpt_path=file)
    assert (resumed["restored"].step, resumed["trained"]) == (6, 6)


def test_after_a_resize_the_epoch_starts_over(fit, tmp_path):
    assert fit(2, tmp_path, ["fsdp", "stateful"], kill_after=6) == [KILLED] * 2
    (resumed,) = fit(1, tmp_path, ["stateful"])
    assert (resumed["restored"].step, resumed["trained"]) == (6, 8)
    assert any("starts its data over" in warning for warning in resumed["warnings"])


@pytest.mark.parametrize("features", [[], ["stateful"], ["stream"]])
def test_a_fit_that_max_steps_cut_short_finishes_its_epoch_when_it_is_extended(fit, tmp_path, features):
    for steps, trained in ((6, 6), (6, 0), (8, 2), (-1, 4)):
        (outcome,) = fit(1, tmp_path, features, steps=steps, every_n_train_steps=5)
        assert outcome["trained"] == trained
    assert [outcome["end"]] == ends(fit(1, None, features))


@pytest.mark.parametrize("world", [1, 2])
def test_a_fit_that_stopped_early_stays_stopped(fit, tmp_path, world):
    assert [fit(world, tmp_path, ["early"])[0]["trained"] for _ in range(2)] == [8, 0]


def test_the_tuners_trials_are_not_the_runs_steps(zygote, tmp_path):
    (outcome,) = zygote.launcher("tests.integrations.lightning_fits", "tune_and_fit")(1, tmp_path)
    assert outcome["trials"] > 20 and outcome["restored"] is None
    assert set(outcome["rates"]) == {outcome["lr"]}


def test_a_stop_in_the_middle_of_an_accumulation_loses_no_batch(fit, tmp_path):
    options = {"features": ["accumulate"], "every_n_train_steps": 10}
    assert fit(1, tmp_path, kill_after=2, gently=True, **options)[0]["trained"] == 6
    (resumed,) = fit(1, tmp_path, **options)
    assert (resumed["restored"].step, resumed["trained"]) == (3, 6)


@pytest.mark.parametrize("kind", ["FSDPStrategy", "XLAStrategy"])
def test_shards_that_cannot_be_read_are_refused_before_training(zygote, tmp_path, kind):
    with pytest.raises(mc.InvalidArgument, match=rf"{kind}\. Use DDP"):
        zygote.launcher("tests.integrations.lightning_fits", "set_up_under")(1, tmp_path, kind)


@pytest.mark.parametrize(
    ("world", "features", "preempt", "stops"),
    [
        (1, "accumulate", Preempt("on_train_batch_start", 2, signal.SIGUSR1), [3]),
        (1, "stateful", Preempt("on_train_batch_start", 3), [4]),  # An epoch's last batch.
        (1, "often ema validation-workers", Preempt("on_validation_batch_start", 6, to="group"), [6]),
        (
            1,
            "stateful workers persistent",
            Preempt("on_train_batch_start", 1, signal.SIGUSR1, to="group"),
            [2],
        ),
        (2, "accumulate often", Preempt("on_train_batch_start", 2, rank=1), [3, 4]),
        (2, "fsdp", Preempt("on_validation_batch_start", 12, rank=1), [12]),  # After the fit's last step.
    ],
)
def test_a_signal_stores_its_step_and_the_fit_goes_on_exactly(fit, tmp_path, world, features, preempt, stops):
    features, never = features.split(), {"every_n_train_steps": 1000, "remote_every": 1000}
    assert fit(world, tmp_path, features, preempt=preempt, **never) == [143] * world
    resumed = fit(world, tmp_path, features)
    assert ends(resumed) == ends(fit(world, None, features))
    assert resumed[0]["restored"].step in stops


@pytest.mark.parametrize(
    ("world", "requeue_on", "sent", "calls"),
    [
        (2, signal.SIGUSR1, signal.SIGUSR1, 1),
        (1, signal.SIGHUP, signal.SIGHUP, 1),
        (1, signal.SIGUSR1, signal.SIGTERM, 0),
    ],
)
def test_slurm_is_asked_to_requeue_once_the_step_is_stored(fit, tmp_path, world, requeue_on, sent, calls):
    (tmp_path / "requeued").touch()
    preempt = Preempt("on_train_batch_start", 1, sent, rank=world - 1)
    assert (
        fit(world, tmp_path, [], preempt=preempt, requeue_on=requeue_on, every_n_train_steps=1000)
        == [143] * world
    )
    (stored,) = Root.at(tmp_path / "run", None).committed()
    assert (tmp_path / "requeued").read_text().splitlines() == [f"requeue 42 e1-g0-s{stored.step}"] * calls
    assert not list(tmp_path.glob("*.ckpt"))


@pytest.mark.parametrize(("handler", "calls"), [("script", 0), ("ignored", 0), ("lightning", 1)])
def test_a_requeue_signal_that_the_script_took_is_left_to_it(fit, tmp_path, handler, calls):
    (tmp_path / "requeued").touch()
    preempt = Preempt("on_train_batch_start", 1, signal.SIGUSR1)
    assert fit(1, tmp_path, [], preempt=preempt, requeue_on=signal.SIGUSR1, requeue_handler=handler) == [143]
    assert len((tmp_path / "requeued").read_text().splitlines()) == calls
    assert (tmp_path / "handled").exists() == (handler == "script")
    assert not list(tmp_path.glob("*.ckpt"))


@pytest.fixture
def fit_in_a_fork(zygote):
    return zygote.launcher("tests.integrations.lightning_fits", "fit_in_a_fork")


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_fit_start"])
def test_a_spawned_rank_with_workers_exits_after_an_exception(fit_in_a_fork, tmp_path, hook):
    with pytest.raises(ProcessRaisedException, match=f"RuntimeError: failed in {hook}"):
        fit_in_a_fork(1, tmp_path, fail_in=hook)


@pytest.mark.parametrize(
    ("preempt", "handler", "status", "stored"),
    [
        (Preempt("on_train_batch_start", 1), False, 143, 2),
        (Preempt("on_train_batch_start", 1), True, 7, 2),
        (Preempt("on_train_end", 4), True, 7, 4),
    ],
)
def test_a_spawned_rank_with_workers_stops_on_a_signal(
    fit_in_a_fork, tmp_path, preempt, handler, status, stored
):
    with pytest.raises(ProcessExitedException, match=f"exit code {status}"):
        fit_in_a_fork(1, tmp_path, preempt=preempt, handler=handler)
    assert max(snapshot.step for snapshot in Root.at(tmp_path / "run", None).committed()) == stored


def test_a_fit_without_workers_needs_no_dev_shm(fit, tmp_path):
    assert fit(1, tmp_path, ["no-shm"], epochs=1)[0]["trained"] == 4


def test_off_the_main_thread_it_fits_and_says_that_signals_keep_their_effect(fit, tmp_path):
    (outcome,) = fit(1, tmp_path, ["thread"])
    assert outcome["trained"] == 12
    assert sum("only to the main thread" in warning for warning in outcome["warnings"]) == 1
