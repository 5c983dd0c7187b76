import pytest

from mithril_ckpt.fleet import protocol
from mithril_ckpt.fleet.planning import Fleet, Job, compare, policies
from mithril_ckpt.fleet.protocol import ProtocolTimes, protocol_times

COSTS = {
    "step": {"store": {"replicas": 0.01}, "first rank": {"1": 0.3}, "other rank": {"1": 0.2}},
    "recovery": {"store": {"ranks*replicas": 0.001}, "spare's rank": {"replica_ranks": 0.02}},
}


def test_roles_take_turns_but_ranks_work_side_by_side(monkeypatch):
    monkeypatch.setattr(protocol, "CPU_SECONDS", COSTS)
    times = protocol_times(ranks=1000, replica_ranks=100)
    assert (times.step_s, times.recovery_s) == pytest.approx((0.1 + 0.3, 10 + 2))


def test_the_protocol_costs_fencing_alone(monkeypatch):
    fleet, job = (
        Fleet(gpus=1000, mtbi_s=1e6),
        Job(replica_gpus=100, state_gb=1, step_s=1.6, save_overhead_s=0),
    )
    found, pauses_s = [], []
    for costs in ({"step": {}, "recovery": {}}, COSTS):
        monkeypatch.setattr(protocol, "CPU_SECONDS", costs)
        found.append(compare(fleet, job, days=1))
        pauses_s.append(policies(fleet, job)["fencing"].fencing.pause_s)
    (*others, free), (*same, taxed) = found
    assert others == same and free.protocol == ProtocolTimes(0, 0)
    assert pauses_s[1] - pauses_s[0] == pytest.approx(12)
    assert (taxed.shares.goodput, taxed.shares.stalls) == pytest.approx((0.8, 0.2), abs=0.001)
    assert sum(vars(taxed.shares).values()) == pytest.approx(1)


def test_every_fitted_term_is_one_that_the_model_knows():
    small, large = protocol_times(16_384, 1024), protocol_times(131_072, 1024)
    assert 0 < small.step_s <= large.step_s and small.step_s < small.recovery_s <= large.recovery_s
