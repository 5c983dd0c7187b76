"""A group whose state has a `FrozenBase` recovers as one with the bare module does."""

import pytest

import mithril_ckpt as mc
from mithril_ckpt.recovery import private_state
from tests.recovery.jobs import Job
from tests.recovery.trainer import Fault, Script
from tests.state.frozen_models import Tuned

pytestmark = pytest.mark.usefixtures("sockets")
TOTAL = 6
KILL = (Fault(1, 4, "forward"),)


def run(folder, frozen, spares, faults=KILL, ckpt_options=None, refill=True, **options):
    script = Script(
        folder, TOTAL, faults, {"save_every": 2, **options}, False, ckpt_options or {}, frozen=frozen
    )
    job = Job(script, spares=spares, refill=refill).run()
    assert job.code == 0 and not job.notes("error")
    job.check_every_fault_fired()
    job.check_no_step_repeated()
    return job


def test_only_its_buffers_travel_with_a_vote():
    model = Tuned()
    for place in (lambda one: one, lambda one: {"inside": [one]}):
        units = private_state.capture({"model": place(model)})
        assert private_state.capture({"model": place(mc.FrozenBase(model))}) == units
        assert len(units) == len(list(model.buffers()))


def test_a_spare_takes_over_exactly(tmp_path):
    reference = run(tmp_path / "reference", "undeclared", spares=0, faults=())
    for frozen, options in (("stored", {"parity_group": 3}), ("fingerprint", {"slots": 1})):
        job = run(tmp_path / frozen, frozen, spares=1, ckpt_options=options)
        assert job.results() == reference.results() and not job.notes("warning")


def test_the_survivors_go_on_with_all_of_the_base(tmp_path):
    options = {"spares": 0, "refill": False, "on_fault": "shrink", "min_replicas": 2}
    stored, unstored = (run(tmp_path / kind, kind, **options) for kind in ("stored", "fingerprint"))
    assert stored.results() == unstored.results() and stored.results().keys() == {(0, 0), (2, 0)}
    whole = mc.load(tmp_path / "stored/root", keys=["model"])["model"]
    with pytest.warns(mc.CheckpointWarning, match="left out"):
        rest = mc.load(tmp_path / "fingerprint/root", keys=["model"])["model"]
    assert whole.keys() - rest.keys() == {"0.weight", "0.bias"}
    assert mc.load_into({"model": whole}, tmp_path / "fingerprint/root").step == TOTAL
