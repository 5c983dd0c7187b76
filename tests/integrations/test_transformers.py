import signal

import pytest

import mithril_ckpt as mc
from mithril_ckpt.tiers.root import Root
from tests.recipes.jobs import only_when_long
from tests.support.frameworks import Preempt

KILLED = -signal.SIGKILL


@pytest.fixture
def train(zygote):
    return zygote.launcher("tests.integrations.transformers_runs", "train")


def ends(outcomes):
    return [outcome["end"] for outcome in outcomes]


# An epoch has 4 batches, so a kill after step 4 falls between two epochs.
@pytest.mark.parametrize(
    ("world", "features", "kills"),
    [
        (1, "scaler", (1, 4, 7)),
        (1, "stateful evaluate", (2, 4, 6)),
        (1, "epoch accumulate compile", (2,)),
        (2, "scaler accumulate", (3,)),
        (2, "stateful best", (6,)),
        (2, "fsdp best", (6,)),
    ],
)
def test_a_killed_run_ends_as_the_stock_trainer_does(train, tmp_path, world, features, kills):
    features = features.split()
    reference = train(world, tmp_path, features, stock=True)
    for step in kills:
        assert train(world, tmp_path, features, kill_after=step) == [KILLED] * world
    resumed = train(world, tmp_path, features, resume=True, overlap=True)
    assert ends(resumed) == ends(reference)
    for rank in resumed:
        assert rank["restored"].step == kills[-1] and rank["restored"].bytes_by_tier["memory"] > 0
        assert rank["trained"] == reference[0]["trained"] - kills[-1]
    assert not list((tmp_path / "out").iterdir())
    if "best" in features:
        assert (best := resumed[0]["end"]["best"]) < kills[-1]
        assert list(Root.at(tmp_path / "run", None).pins()) == [f"best-{best}"]


def test_takes_over_from_a_trainer_folder_and_passes_over_a_damaged_step(train, tmp_path):
    train(1, tmp_path, [], stock=True)
    folder = str(tmp_path / "stock" / "checkpoint-8")
    (first,) = train(1, tmp_path, [], resume=folder)
    assert (first["restored"], first["trained"]) == (None, 4)

    newest = [path for path in (tmp_path / "run").glob("*/*-s12/**/*") if path.is_file()]
    chunk = max(newest, key=lambda path: path.stat().st_size)
    chunk.write_bytes(bytes(chunk.stat().st_size))
    (second,) = train(1, tmp_path, [], resume=folder)
    assert (second["restored"].step, second["trained"], second["end"]) == (11, 1, first["end"])
    assert any("restored the older" in warning for warning in second["warnings"])

    with pytest.raises(mc.InvalidArgument, match="this run is at step 12"):
        train(1, tmp_path, [], resume=False)


@pytest.mark.long
@only_when_long
def test_fsdp2_is_exported_whole_and_resumes_on_more_ranks(zygote, train, tmp_path):
    saved = train(2, tmp_path, ["fsdp", "short"])
    (exported,) = zygote.launcher("tests.integrations.transformers_runs", "export")(1, tmp_path)
    assert exported["model"] == saved[0]["end"]["model"]
    for rank in train(3, tmp_path, ["fsdp", "short"]):
        assert (rank["restored"].step, rank["end"]) == (6, saved[0]["end"])
    assert train(3, tmp_path, ["fsdp"])[0]["trained"] == 6


def test_resumes_on_fewer_ranks(train, tmp_path):
    assert train(2, tmp_path, [], kill_after=6) == [KILLED] * 2
    (resumed,) = train(1, tmp_path, [], resume_from=5)
    assert (resumed["restored"].step, resumed["trained"]) == (5, 7)
    assert any("after 1 batches of epoch 1" in warning for warning in resumed["warnings"])


@pytest.mark.parametrize(("features", "steps"), [(["short"], 6), (["best", "early"], 3)])
def test_a_finished_run_trains_no_further(train, tmp_path, features, steps):
    assert train(1, tmp_path, features, kill_after=2) == [KILLED]
    (first,), (again,) = train(1, tmp_path, features), train(1, tmp_path, features)
    assert (first["trained"], again["trained"]) == (steps - 2, 0)
    assert again["end"]["model"] == first["end"]["model"]


@pytest.mark.parametrize(
    ("world", "features", "preempt", "stops"),
    [
        (1, "never accumulate", Preempt("on_substep_end", 2, signal.SIGUSR1), [3]),
        (1, "evaluate stateful", Preempt("on_step_begin", 3), [4]),  # An epoch's last batch.
        (1, "best seldom", Preempt("on_prediction_step", 1), [1]),  # The best step, but off the schedule.
        (1, "never workers persistent evaluate", Preempt("on_step_begin", 5, to="all"), [6]),
        (1, "never jit workers persistent", Preempt("on_step_begin", 3), [4]),
        (2, "best seldom", Preempt("on_prediction_step", 5, rank=1), [5, 6]),
        (2, "never", Preempt("on_epoch_end", 12, signal.SIGUSR1, rank=1), [12]),  # After the last step.
    ],
)
def test_a_signal_stores_its_step_and_the_run_goes_on_exactly(
    train, tmp_path, world, features, preempt, stops
):
    features = features.split()
    reference = train(world, tmp_path / "calm", features)
    assert train(world, tmp_path, features, preempt=preempt, remote_every=1000) == [143] * world
    resumed = train(world, tmp_path, features)
    assert ends(resumed) == ends(reference)
    assert resumed[0]["restored"].step in stops
    assert resumed[0]["trained"] == reference[0]["trained"] - resumed[0]["restored"].step


@pytest.mark.parametrize(
    ("before", "after", "started"),
    [
        ((None, [None]), (None, []), []),
        ((None, [None]), (None, [None]), ["eval"]),
        ((["a", "b"], ["a", "b", None]), (["a"], []), ["a"]),
    ],
)
def test_a_resume_starts_the_evaluation_workers_that_it_has_data_for(
    zygote, tmp_path, before, after, started
):
    run = zygote.launcher("tests.integrations.transformers_runs", "evaluate_and_train")
    assert run(1, tmp_path, 1, *before)[0]["started"] == [name or "eval" for name in before[1]]
    (resumed,) = run(1, tmp_path, 2, *after)
    assert (resumed["restored"].step, resumed["step"], resumed["started"]) == (1, 2, started)


def test_the_scripts_own_handler_runs_once_the_step_is_stored(train, tmp_path):
    assert train(1, tmp_path, ["never", "handler"], preempt=Preempt("on_step_begin", 1)) == [7]
    assert train(1, tmp_path, [])[0]["restored"].step == 2


def test_a_second_train_listens_again(train, tmp_path):
    assert train(1, tmp_path, ["seldom", "twice"], preempt=Preempt("on_step_begin", 12)) == [143]
    assert mc.load(tmp_path / "run", 13, keys=["model"])["model"]


def test_a_signal_after_the_ranks_last_asked_is_not_swallowed(train, tmp_path):
    assert train(1, tmp_path, ["seldom"], preempt=Preempt("on_train_end", 12)) == [143]


def test_off_the_main_thread_it_trains_and_says_that_signals_keep_their_effect(train, tmp_path):
    assert train(1, tmp_path, ["thread"], preempt=Preempt("on_step_begin", 2)) == [-signal.SIGTERM]
    (resumed,) = train(1, tmp_path, ["thread"])
    assert resumed["restored"].step + resumed["trained"] == 12
    assert sum("only to the main thread" in warning for warning in resumed["warnings"]) == 1


@pytest.mark.parametrize("kind", ["growing", "pruned", "qlora", "masters", "8bit"])
def test_an_unusual_model_or_optimizer_resumes_exactly(zygote, tmp_path, kind):
    run = zygote.launcher("tests.integrations.transformers_runs", "train_special")
    run(1, tmp_path, kind, stop_after=3)
    (resumed,), (reference,) = run(1, tmp_path, kind), run(1, tmp_path, kind, stock=True)
    assert (resumed["restored"].step, resumed["end"], resumed["warnings"]) == (3, reference["end"], [])


def test_shards_that_cannot_be_read_are_refused_before_training(zygote, tmp_path):
    with pytest.raises(mc.InvalidArgument, match="FSDP1 or XLA"):
        zygote.launcher("tests.integrations.transformers_runs", "build_under_xla")(1, tmp_path)


def test_the_advice_of_its_errors_works(zygote, tmp_path):
    (result,) = zygote.launcher("tests.integrations.transformers_runs", "follow_advice")(1, tmp_path)
    for (error, step), advice in zip(result["outcomes"], ("Rename", "a new root", "of its own"), strict=True):
        assert advice in error and step == 1
