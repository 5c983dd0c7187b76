"""One case: a job, a step to save at, a target to resume in, and a route there.

    python -m tests.differential.cases SEED [COUNT] [NAME=CHOICE ...]

replays and describes cases. A single case that fails is also made as plain as it can be, and traced.
"""

import math
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

import mithril_ckpt as mc
from tests.differential.draws import Draws
from tests.differential.facts import facts_of
from tests.differential.jobs import Job, state_dicts
from tests.differential.routes import ROUTES, Dcp, DcpFiles, Engine, Export, Reference
from tests.differential.values import CLASSES, OF_CLASSES

EXACT, REFUSED, FAILED = "exact", "refused at save", "FAILED"
NO_TRAINING, NO_REFERENCE = "does not train", "torch.save is not exact"
# Training is exact, and a warning has named the values whose class the reader could not have.
CLASSLESS = "exact but for named classes"
# dcp.load fills what the target's state_dict names, in place. No adapter has a say in that.
DCP_FAILS = "dcp.load fails with its own files too"
# The file holds what only a full unpickling can build, which import never does.
NO_IMPORT = "export says that import will refuse it"
COMPARED = (EXACT, CLASSLESS, REFUSED, FAILED)
_STEPS_AFTER = 3


class Outcome(NamedTuple):
    draws: Draws
    verdict: str
    why: str = ""
    error: BaseException | None = None

    def __str__(self):
        return f"{self.verdict}: {self.draws}" + (f"\n    {self.why}" if self.why else "")


def _go_on(job):
    """The facts of a job's state now and some steps later, and the losses in between."""
    now = facts_of(state_dicts(job.parts), ("at first",))
    losses = job.train(_STEPS_AFTER).losses[-_STEPS_AFTER:]
    weights = list(job.model.parameters())
    return (
        now
        | facts_of(losses, ("result", "losses"))
        | facts_of(weights, ("result", "weights"))
        | facts_of(state_dicts(job.parts), ("at last",))
    )


def _target(draws, source):
    kind = draws.one("target", ("fresh", "fresh", "rolled_back", "warmed_up"))
    if kind == "rolled_back":
        return source
    return Job(draws, resumed=True).train(1 if kind == "warmed_up" else 0)


def _differing(got, want):
    return [path for path, fact in want.items() if path not in got or got[path] != fact]


def _said(error):
    return f"{type(error).__name__}: {error}"[:400]


@contextmanager
def _surroundings():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True, warn_only=True)  # This also fills `torch.empty` with NaN.
    try:
        # Tracing takes seconds and leaves nothing in a state. The wrappers of torch.compile are still there.
        with warnings.catch_warnings(action="ignore"), torch.compiler.set_stance("force_eager"):
            torch.backends.mkldnn.enabled = False  # Its bfloat16 convolutions differ from run to run.
            yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_num_threads(threads)
        torch.backends.mkldnn.enabled = True


def run_case(engine, draws):
    with (
        _surroundings(),
        torch.serialization.safe_globals(CLASSES if draws.flag("safe_globals", 0.5) else []),
    ):
        outcome = Outcome(draws, *_run(engine, draws))
    if outcome.error:
        traceback.clear_frames(outcome.error.__traceback__)  # They would keep the case's jobs alive.
    return outcome


def _run(engine, draws):
    saved_at, reference = draws.one("saved_at", (1, 0, 2, 3, 3, 4, 5)), Reference()
    try:
        source = Job(draws).train(saved_at)
        try:
            reference.save(source)
        except Exception as error:
            return NO_REFERENCE, _said(error), error
        truth = _go_on(source)
    except Exception as error:
        return NO_TRAINING, _said(error), error
    if not all(map(math.isfinite, source.losses)):
        return NO_TRAINING, "the loss is not finite"
    try:
        target = _target(draws, source)
        reference.restore(target)
        lost = _differing(_go_on(target), truth)
    except Exception as error:
        return NO_REFERENCE, _said(error), error
    if any(path[0] == "result" for path in lost):
        return NO_REFERENCE, f"it differs in {lost[0]}"
    # Facts without effect that the reference loses too, such as an address, are not held against the engine.
    for path in lost:
        del truth[path]
    if draws.made.get("upgraded"):  # torch gives an optimizer back the names that its model no longer has.
        truth = {path: fact for path, fact in truth.items() if "param_names" not in path}
    if draws.made["library"] == "bitsandbytes":
        # Its step reorders the weights. A gradient follows the live weight, and a live copy keeps its order.
        following = ["gradients"] if draws.made["target"] == "fresh" else ["gradients", "best"]
        truth = {
            path: fact for path, fact in truth.items() if path[-1] != "<order>" or path[1] not in following
        }
    route = ROUTES[draws.one("route", ROUTES, plain=0.15)](engine)
    verdict, why, error = _attempt(draws, route, saved_at, truth)
    if error and verdict != REFUSED:
        engine.recover(route.overlap)
    if verdict == FAILED and isinstance(route, Dcp):
        theirs = _attempt(draws, DcpFiles(engine), saved_at, truth)
        # Where ours is wrong in silence, theirs must be wrong in the same value.
        if theirs[0] == FAILED and (theirs[2] or (not error and _place(theirs[1]) == _place(why))):
            verdict = DCP_FAILS
    return verdict, why, error


def _place(why):
    return why.partition(" is ")[0]


def _attempt(*arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", mc.CheckpointWarning)
        try:
            return _compare(*arguments, caught)
        except Exception as error:
            foretold = _was_said("`mithril import` refuses it", caught) and "could run code" in str(error)
            return NO_IMPORT if foretold else FAILED, _said(error), error


def _was_said(text, caught):
    return any(text in str(warning.message) for warning in caught)


def _is_of_a_class(path, fact):
    return path[1] in OF_CLASSES or (isinstance(fact, tuple) and fact[0] in CLASSES)


def _compare(draws, route, saved_at, truth, caught):
    # Earlier saves leave the engine with plans for a state that has changed since.
    first = min(1, saved_at) if draws.flag("saved_before", 0.3) else saved_at
    source = Job(draws).train(first)
    for step in range(first, saved_at + 1):
        try:
            route.save(source.train(step > first))
        except mc.UnsupportedState as error:  # The first save of a value that has only now appeared counts.
            return REFUSED, str(error), error
    if wrong := _differing(_go_on(source), truth):
        return FAILED, f"saving changed the job, in {wrong[0]}", None
    target = _target(draws, source)
    route.restore(target)
    got = _go_on(target)
    if not (wrong := _differing(got, truth)):
        return EXACT, "", None
    # A reader that is given the classes must use them. Only an export never does.
    if _was_said("plain data", caught) and (isinstance(route, Export) or not draws.made["safe_globals"]):
        wrong = [path for path in wrong if not _is_of_a_class(path, truth[path])]
    if not wrong:
        return CLASSLESS, "", None
    path, effect = wrong[0], "training" if any(path[0] == "result" for path in wrong) else "only the state"
    why = f"{effect} differs: {path} is {got.get(path, 'absent')!s:.90}, not {truth[path]!s:.90}"
    return FAILED, why, None


def plainest(engine, outcome):
    """The same failure, with each choice that it does not need made plain."""
    tried = set()
    while untried := [name for name in outcome.draws.unusual() if name not in tried]:
        draws, name = outcome.draws, untried[0]
        tried.add(name)
        plainer = run_case(
            engine, Draws(draws.seed, draws.fixed | {name: draws.plainest[name]}, plain=draws.plain)
        )
        if plainer.verdict == FAILED and type(plainer.error) is type(outcome.error):
            outcome = plainer
    return outcome


def tally(outcomes):
    verdicts = Counter(outcome.verdict for outcome in outcomes)
    compared = [outcome.draws.made for outcome in outcomes if outcome.verdict in COMPARED]
    routes = Counter(made["route"] for made in compared)
    kinds = Counter(library for library, _ in {(made["library"], made["optimizer"]) for made in compared})
    return "\n".join(
        f"{title}: {', '.join(f'{name} {count}' for name, count in counts.most_common())}"
        for title, counts in [
            (f"{len(outcomes)} drawn, {len(compared)} compared", verdicts),
            ("compared by route", routes),
            ("kinds of optimizer compared", kinds),
        ]
    )


def main(arguments):
    fixed = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    first, count = [*(int(argument) for argument in arguments if "=" not in argument), 1][:2]
    os.environ["MITHRIL_HOST"] = "127.0.0.1"
    outcomes = []
    with tempfile.TemporaryDirectory() as folder, closing(Engine(Path(folder))) as engine:
        for seed in range(first, first + count):
            outcomes.append(run_case(engine, Draws(seed, fixed)))
            print(outcomes[-1], flush=True)
        if count > 1:
            print(tally(outcomes))
        else:
            outcome = plainest(engine, outcomes[0]) if outcomes[0].verdict == FAILED else outcomes[0]
            if outcome.error:
                traceback.print_exception(outcome.error)
            if outcome.verdict == FAILED:
                print(f"At its plainest, {outcome}")
    return any(outcome.verdict == FAILED for outcome in outcomes)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(main(sys.argv[1:]))
