from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.coordinator_link import Downlink
from mithril_ckpt.agent.rules.coordinator import Coordinator
from mithril_ckpt.errors import name_ranks
from mithril_ckpt.wire.messages import TIERS, Follow, Lag, Report
from mithril_ckpt.wire.snapshot_status import StatusTable
from tests.support.rules import RUN, job, receipt, snap, status


def coordinator_of(world, **settings):
    return Coordinator(job(world, **settings), StatusTable(), 0.0)


def arrive(coordinator, step, ranks, tier="memory", now_s=0.0, failing=()):
    for rank in ranks:
        coordinator.arrive(receipt(step, rank, coordinator.world), tier, now_s, failing)
    return coordinator.statuses[snap(step)]


def test_a_step_is_complete_with_its_last_rank_and_repeats_do_not_count():
    coordinator = coordinator_of(3)
    assert not arrive(coordinator, 1, [0, 2, 0, 2]).complete
    assert coordinator.lags() == (Lag(snap(1), "memory", (1,), 1),)
    assert arrive(coordinator, 1, [1]).complete == {"memory"}
    assert coordinator.lags() == ()


def test_receipts_of_another_job_do_not_count():
    coordinator = coordinator_of(1)
    for stray in (receipt(1, epoch=2), receipt(1, world=2), receipt(1, rank=1)):
        coordinator.arrive(stray, "memory", 0.0)
    assert list(coordinator.statuses) == []


def test_a_durable_tier_is_complete_only_once_acknowledged():
    coordinator = coordinator_of(2)
    assert "remote" not in arrive(coordinator, 1, [0, 1], "remote").complete
    assert list(coordinator.ready) == [(snap(1), "remote")]
    coordinator.acknowledge(snap(1), "remote")
    assert "remote" in coordinator.statuses[snap(1)].complete
    assert not coordinator.ready


def test_a_step_that_a_rank_skips_fails_in_either_order():
    for order in ([(1, 0), (2, 1)], [(2, 1), (1, 0)]):
        coordinator = coordinator_of(2)
        for step, rank in order:
            arrive(coordinator, step, [rank])
        lost = coordinator.statuses[snap(1)]
        assert lost.failed == set(TIERS) and lost.reason.startswith("rank 1 did not save it")
        assert arrive(coordinator, 2, [0]).complete == {"memory"}


def test_shared_state_that_the_ranks_do_not_cover_fails_the_step():
    coordinator = coordinator_of(1)
    coordinator.arrive(receipt(1, balance=5), "memory", 0.0)
    assert "do not cover" in coordinator.statuses[snap(1)].reason
    assert not coordinator.statuses[snap(1)].complete


def test_a_timed_tier_takes_one_step_at_a_time():
    coordinator = coordinator_of(1, remote_interval_s=10)
    named = [bool(arrive(coordinator, step, [0], now_s=s).bound) for step, s in enumerate((9, 10, 15, 50))]
    assert named == [False, True, False, False]
    coordinator.acknowledge(snap(1), "remote")
    assert arrive(coordinator, 4, [0], now_s=51).bound == {"remote"}


def test_a_broken_disk_does_not_keep_steps_from_a_timed_root():
    coordinator = coordinator_of(1, local_dir="/nvme", local_interval_s=1, remote_interval_s=10)
    assert arrive(coordinator, 1, [0], now_s=1).bound == {"local"}
    assert not arrive(coordinator, 2, [0], now_s=10).bound
    assert "remote" in arrive(coordinator, 3, [0], now_s=11, failing={"local"}).bound
    assert coordinator.statuses[snap(1)].failed == {"local"}


def test_a_timed_root_binds_no_step_to_a_disk_that_goes_by_steps():
    """Nothing would free such a step's slot while the disk is broken, so training would stall."""
    coordinator = coordinator_of(1, local_dir="/nvme", remote_interval_s=10)
    assert arrive(coordinator, 1, [0], now_s=10).bound == {"remote"}


def test_receipts_of_a_step_that_has_ended_do_not_search_the_other_ranks():
    class Counted(dict):
        searches = 0

        def items(self):
            self.searches += 1
            return super().items()

    coordinator = coordinator_of(100)
    coordinator._newest = newest = Counted()
    coordinator.statuses.merge(status(1, failed="memory"))
    arrive(coordinator, 1, range(100))
    arrive(coordinator, 2, range(100))
    assert newest.searches == 1


def test_the_links_of_16384_ranks_are_woken_once_for_each_tier(tmp_path):
    agent, wakes = Agent(str(tmp_path), "n0"), []
    with agent.change():
        agent.begin(big := job(2048, 8, peers=1, local_dir=str(tmp_path)))
    links = [Downlink(agent, Follow(RUN, big.term, node.name)) for node in big.nodes]
    links[0].woken.notify_all = lambda: wakes.append(1)
    for tier in TIERS:
        for link, node in zip(links, big.nodes, strict=True):
            arrivals = [(receipt(1, rank, 16384), tier) for rank in node.ranks]
            link.hear(Report([status(1, bound=" ".join(TIERS))], arrivals))
        if tier in ("local", "remote"):
            with agent.change():
                agent.coordinator.acknowledge(snap(1), tier)
    assert links[-1].news().statuses[0].complete == set(TIERS)
    assert len(wakes) == 1 + len(TIERS)


def test_long_lists_of_ranks_are_cut_short():
    assert name_ranks([3]) == "rank 3"
    assert name_ranks(range(100)).endswith("14, 15 and 84 more")
