"""Wherever `torch.save` and `load_state_dict` resume a job bit for bit, so does each of our routes.

The other right answers are a refusal at the first save, and a warning that names a lost class.
A failure names its seed, and `python -m tests.differential.cases SEED` replays it.
"""

import itertools
import re
from contextlib import closing

import pytest
import torch

from tests.differential import routes
from tests.differential.cases import CLASSLESS, COMPARED, EXACT, FAILED, REFUSED, plainest, run_case, tally
from tests.differential.draws import Draws
from tests.differential.optimizers import LIBRARIES, NEED_A_PROCESS_GROUP
from tests.faults.trainer import LONG, SEED

CASES = 2000 if LONG else 80
# Some of pytorch_optimizer's keep objects of their own classes in their state. torchft's transport has no
# live state to take a class from.
KNOWN_REFUSALS = re.compile(r"holds a pytorch_optimizer\.|a replica finds no class by its name")
CHANNELS_LAST = {"block0": "conv2d", "layout": "channels_last", "kernel": "fused", "saved_at": 3}


@pytest.fixture
def engine(tmp_path, monkeypatch):
    monkeypatch.setenv("MITHRIL_HOST", "127.0.0.1")
    with closing(routes.Engine(tmp_path)) as made:
        yield made


def is_right(outcome):
    if outcome.verdict != REFUSED:
        return outcome.verdict in (EXACT, CLASSLESS)
    is_listed = outcome.draws.made["safe_globals"] and "add_safe_globals" in outcome.why
    return KNOWN_REFUSALS.search(outcome.why) and not is_listed


def plain(**fixed):
    return Draws(0, fixed, plain=True)


@pytest.mark.long
@pytest.mark.timeout(7200 if LONG else 600)
def test_random_jobs_resume_exactly(engine, capsys):
    outcomes, compared = [], []
    for seed in itertools.count(SEED * 2 * CASES):
        outcomes.append(run_case(engine, Draws(seed)))
        compared += [outcomes[-1]] if outcomes[-1].verdict in COMPARED else []
        assert len(outcomes) <= 2 * CASES, f"too few jobs resume with torch.save:\n{tally(outcomes)}"
        if len(compared) == CASES:
            break
    if LONG:
        with capsys.disabled():
            print(f"\n{tally(outcomes)}")
    wrong = [str(outcome) for outcome in compared if not is_right(outcome)]
    assert not wrong, "\n".join(wrong)
    assert sum(outcome.verdict == REFUSED for outcome in compared) <= CASES // 25
    assert {outcome.draws.made["route"] for outcome in compared} == set(routes.ROUTES)


@pytest.mark.long
@pytest.mark.skipif(not LONG, reason="slow: set MITHRIL_LONG=1")
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("library", LIBRARIES)
def test_every_optimizer(engine, library):
    """Chance alone would leave some out, and would not notice one that never trains."""
    outcomes = [
        run_case(engine, plain(library=library, optimizer=name, route=route, saved_at=3))
        for name in sorted(LIBRARIES[library].keys() - NEED_A_PROCESS_GROUP)
        for route in ("restore", "load")
    ]
    assert [str(outcome) for outcome in outcomes if not is_right(outcome)] == []


@pytest.mark.parametrize("route", routes.ROUTES)
def test_channels_last_with_a_fused_optimizer(engine, route):
    outcome = run_case(engine, plain(**CHANNELS_LAST, route=route, held="optim"))
    assert outcome.verdict == EXACT, outcome


@pytest.mark.parametrize(
    "fixed",
    [
        {"anchor": True},
        {"anchor": True, "saved_at": 3, "route": "dcp"},
        {"best": True, "library": "bitsandbytes", "layout": "reversed"},
        {"groups": "named", "library": "bitsandbytes", "route": "load"},
        {"optimizer_wrapper": "TRAC", "route": "load"},
        {"library": "pytorch_optimizer", "optimizer": "AggMo", "route": "dcp"},
        {"block0": "torchao_int8", "route": "export"},
        {"library": "torchao", "route": "import"},
        {"block0": "dynamic_int8", "wrapper0": "checkpointed", "route": "load"},
        {"block0": "pruned", "wrapper0": "compiled", "held": "model,optim,schedule", "route": "import"},
        {"anchor": True, "held": "model,optim,schedule", "route": "dcp"},
    ],
    ids=lambda fixed: "-".join(f"{name}={choice}" for name, choice in fixed.items()),
)
def test_rare_jobs(engine, fixed):
    outcome = run_case(engine, plain(**fixed))
    assert outcome.verdict == EXACT, outcome


def test_a_route_that_loses_strides_is_caught(engine, monkeypatch):
    class RowMajorDouble(routes.Reference, routes.Load):
        def restore(self, job):
            super().restore(job)
            for state in job.optimizer.state.values():
                state.update(
                    {key: value.contiguous() for key, value in state.items() if torch.is_tensor(value)}
                )

    monkeypatch.setitem(routes.ROUTES, "load", RowMajorDouble)
    outcome = run_case(engine, plain(**CHANNELS_LAST, route="load", schedule="cosine"))
    assert outcome.verdict == FAILED
    assert outcome.why.startswith("training differs")
    needed = plainest(engine, outcome).draws.unusual()
    assert "layout" in needed
    assert "schedule" not in needed
