"""A group of one replica in this process: wrong calls, and the store's side of things."""

import signal
import subprocess
import threading
from functools import partial
from itertools import islice

import psutil
import pytest
import torch
from msgspec.structs import replace
from torch import nn

import mithril_ckpt as mc
from mithril_ckpt.recovery import incarnation, store
from mithril_ckpt.recovery.group_keys import GroupKeys
from mithril_ckpt.recovery.rules import membership
from mithril_ckpt.recovery.rules.membership import GroupPolicy
from mithril_ckpt.wire import messages
from tests.recovery.jobs import MITHRIL
from tests.support.commands import mithril
from tests.support.runs import committed

pytestmark = pytest.mark.usefixtures("sockets")


@pytest.fixture
def server(monkeypatch):
    server = store.serve()
    variables = {"STORE": store.address_of(server), "REPLICAS": "1", "REPLICA": "0", "HOST": "127.0.0.1"}
    for name, value in variables.items():
        monkeypatch.setenv(f"MITHRIL_{name}", value)
    return server


@pytest.fixture
def ckpt(tmp_path):
    with mc.Checkpointer(tmp_path / "root") as ckpt:
        yield ckpt


@pytest.fixture
def model():
    return nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("options", "variables", "complaint"),
    [
        ({"on_fault": "restart"}, {}, "'replace' or 'shrink'"),
        ({"min_replicas": 1}, {}, "only to on_fault='shrink'"),
        ({"on_fault": "shrink", "min_replicas": 2}, {}, "give 1..1"),
        ({"resume_from": 1.5}, {}, "resume_from is 1.5"),
        ({"save_every": 0}, {}, "save_every is 0"),
        ({"check_every": 0}, {}, "check_every is 0"),
        ({"replace_slower_than": True}, {}, "replace_slower_than is True"),
        ({"replace_slower_than": 1}, {}, "1.25 or more"),
        ({"lease": float("nan")}, {}, "lease must be .* not nan"),
        ({"stuck_after": "1m"}, {}, "stuck_after must be .* not '1m'"),
        ({}, {"MITHRIL_STORE": ""}, "mithril run"),
        ({}, {"MITHRIL_STORE": "127.0.0.1"}, "HOST:PORT"),
        ({}, {"MITHRIL_REPLICAS": "0"}, "number of replicas"),
        ({}, {"MITHRIL_REPLICA": "1"}, "0..0, or to 'spare'"),
        ({}, {"WORLD_SIZE": "2"}, "init_process_group"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_starts(server, monkeypatch, options, variables, complaint):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(mc.InvalidArgument, match=complaint):
        mc.ReplicaGroup(None, {}, **options)
    assert GroupKeys(server).peek() is None


def test_wrong_calls_name_the_cure_and_lose_nothing(server, ckpt, model):
    with mc.ReplicaGroup(ckpt, {"model": model}) as job:
        with pytest.raises(mc.InvalidArgument, match="inside the loop"):
            job.commit(model)
        for _ in job.steps(2):
            with pytest.raises(mc.InvalidArgument, match="takes the modules"):
                job.commit(model.parameters())
            with pytest.raises(mc.InvalidArgument, match="'bias' is not in the group's state"):
                job.commit(model, nn.Linear(2, 2))
            assert job.commit(model)
            with pytest.raises(mc.InvalidArgument, match="once in each step"):
                job.commit(model)
        with pytest.raises(mc.InvalidArgument, match="one loop"):
            job.steps(3)
    assert ckpt.steps()[-1].step == 2


def test_lazy_parameters_are_refused(server, ckpt):
    lazy = nn.LazyLinear(2)
    with pytest.raises(mc.InvalidArgument, match="forward pass before"):
        mc.ReplicaGroup(ckpt, {"model": lazy, "optim": torch.optim.SGD(lazy.parameters())})


def test_a_step_without_a_commit_is_an_error_and_not_an_endless_loop(server, ckpt, model):
    with (
        pytest.raises(mc.InvalidArgument, match="without commit"),
        mc.ReplicaGroup(ckpt, {"model": model}) as job,
    ):
        list(job.steps(2))


def test_a_process_with_other_options_cannot_join(server, ckpt, model):
    GroupKeys(server).begin(GroupPolicy(replicas=1, minimum=1, ranks=1, save_every=7))
    with pytest.raises(mc.InvalidArgument, match="save_every=7"):
        mc.ReplicaGroup(ckpt, {"model": model})


def test_a_process_that_is_joining_while_the_group_starts_again_follows_it(server, ckpt, model, monkeypatch):
    def late(line):
        board = GroupKeys(server)
        board.begin(board.update(lambda view: membership.expire(view, 0)).policy)
        return line

    monkeypatch.setattr(incarnation, "_broadcast_after_all", late)
    with mc.ReplicaGroup(ckpt, {"model": model}) as job:
        assert [step for step in job.steps(2) if job.commit(model)] == [1, 2]
    assert GroupKeys(server).read().attempt == 1


def test_a_late_replica_does_not_move_the_group_off_its_pin(server, tmp_path, model, monkeypatch):
    state = {"model": model}
    with mc.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, state)
        for bias in (100, 900):
            ckpt.restore(state, 1)
            nn.init.constant_(model.bias, bias)
            ckpt.save(2, state)
            ckpt.pin(2, f"bias {bias}")
    monkeypatch.setenv("MITHRIL_REPLICAS", "2")
    options = {"on_fault": "shrink", "spare_timeout": 0.1, "resume_from": "bias 100"}
    with mc.Checkpointer(tmp_path) as ckpt, mc.ReplicaGroup(ckpt, state, **options) as job:
        assert [(step, model.bias[0].item()) for step in job.steps(3) if job.commit(model)] == [(3, 100)]


def test_replicas_that_find_one_step_in_two_epochs_do_not_train_together(server, tmp_path, model):
    with mc.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"model": model})
    GroupKeys(server).scope("ckpt").set("resumed/1/1", "7")  # What another replica would have left.
    with (
        pytest.raises(mc.GroupStopped, match="step 1 in epoch 1, and another in epoch 7"),
        mc.Checkpointer(tmp_path) as ckpt,
        mc.ReplicaGroup(ckpt, {"model": model}) as job,
    ):
        next(job.steps(2))


def test_a_save_by_the_loop_says_that_it_lacks_an_absent_replica(server, tmp_path, model, monkeypatch):
    state = {"model": model, "position": 5}
    with mc.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, state)
    monkeypatch.setenv("MITHRIL_REPLICAS", "2")
    with (
        pytest.warns(mc.CheckpointWarning, match="saved step 2 without the private state of the absent"),
        mc.Checkpointer(tmp_path) as ckpt,
        mc.ReplicaGroup(ckpt, state, on_fault="shrink", spare_timeout=0.1) as job,
    ):
        for step in job.steps(3):
            if job.commit(model) and step == 2:
                ckpt.save(step, state)


def test_a_replica_that_the_view_has_fenced_cannot_save(server, ckpt, model):
    state, keys = {"model": model}, GroupKeys(server)
    with pytest.raises(mc.Fenced), mc.ReplicaGroup(ckpt, state) as job:
        next(job.steps(2))
        keys.update(lambda view: replace(view, seats=(membership.Seat(0, "successor", synced=True),)))
        saves = ckpt.stats()["saves"]
        with pytest.raises(mc.Fenced, match="replica 0 was fenced"):
            ckpt.save(1, state)
        assert ckpt.stats()["saves"] == saves


def test_only_the_last_replica_to_leave_may_still_save(server):
    keys = GroupKeys(server)
    keys.begin(GroupPolicy(replicas=2, minimum=1, ranks=1, save_every=100))
    for replica, name in enumerate("ab"):
        keys.update(partial(membership.arrive, arrivals=[membership.Spare(name, replica)]))
    for name in "ab":
        keys.update(partial(membership.fence, accuser="b", fault=membership.GroupFault(name, 0, "raised")))
    assert not keys.read().seats
    assert [membership.has_gone_on_without(keys.read(), name) for name in "ab"] == [True, False]


def test_an_earlier_releases_agent_is_refused_with_the_cure(server, ckpt, model):
    ckpt._session.ability = messages.SHARES_PARTS  # A test double of such an agent's greeting.
    with pytest.raises(mc.InvalidArgument, match=r"needs a newer agent.*SIGTERM"):
        mc.ReplicaGroup(ckpt, {"model": model})


def test_a_group_of_a_newer_release_is_refused(server, ckpt, model):
    board = GroupKeys(server)
    board.begin(GroupPolicy(replicas=1, minimum=1, ranks=1, save_every=100))
    with pytest.raises(mc.UnsupportedFormat, match="one release"):
        board.update(lambda view: replace(view, format=membership.FORMAT + 1))
    with pytest.raises(mc.UnsupportedFormat, match="one release"):
        mc.ReplicaGroup(ckpt, {"model": model})


@pytest.mark.parametrize("step", [None, 0])
def test_an_older_releases_record_is_refused_only_if_that_release_has_resumed(server, ckpt, model, step):
    keys = GroupKeys(server)
    keys.begin(GroupPolicy(replicas=1, minimum=1, ranks=1, save_every=100))
    with mc.ReplicaGroup(ckpt, {"model": model}, lease=0.5) as job:
        seats = (replace(keys.read().seats[0], synced=step is not None),)
        version = keys.update(lambda view: replace(view, format=1, step=step, seats=seats)).version
        job._monitor.wait(lambda: job._monitor.view.version >= version)
        if step is None:
            assert [step for step in job.steps(2) if job.commit(model)] == [1, 2]
        else:
            with pytest.raises(mc.UnsupportedFormat, match=r"protocol 1\. Run one release"):
                next(job.steps(2))


def test_a_store_whose_job_has_ended_cannot_silently_skip_a_longer_one(server, tmp_path, model):
    def train(total):
        with mc.Checkpointer(tmp_path) as ckpt, mc.ReplicaGroup(ckpt, {"model": model}) as job:
            return [step for step in job.steps(total) if job.commit(model)]

    assert train(2) == [1, 2]
    assert train(2) == []
    with pytest.raises(mc.GroupStopped, match="new store"):
        train(4)


def test_a_job_that_left_its_loop_early_goes_on_at_the_same_store(server, tmp_path, model):
    def train(until):
        with mc.Checkpointer(tmp_path) as ckpt, mc.ReplicaGroup(ckpt, {"model": model}) as job:
            return [step for step in islice(job.steps(5), until) if job.commit(model)]

    assert [train(2), train(1), train(9), train(9)] == [[1, 2], [3], [4, 5], []]


def test_a_group_saves_and_pins_on_request_and_rolls_back(monkeypatch, server, tmp_path, model):
    def train(total, resume_from=None):
        fresh, state, seen = store.serve(), {"model": model, "count": 0}, []
        monkeypatch.setenv("MITHRIL_STORE", store.address_of(fresh))
        with (
            mc.Checkpointer(tmp_path) as ckpt,
            mc.ReplicaGroup(ckpt, state, save_every=2, resume_from=resume_from) as job,
        ):
            for step in job.steps(total):
                state["count"] += 1
                assert job.commit(model) and state["count"] == step
                seen.append(step)
                if step == 3:
                    ckpt.pin(2, "early")
                if step in (4, 5):
                    ckpt.save(step, state, durable=True).wait()
        return seen

    assert train(6) == [1, 2, 3, 4, 5, 6]
    assert train(4, "early") == [3, 4]
    assert train(5) == [5]
    with pytest.warns(mc.CheckpointWarning, match="back to step 2 again.* on to step 5"):
        assert train(3, "early") == [3]
    mithril("rollback", tmp_path, "--step", "early")
    assert [train(3), train(4)] == [[3], [4]]


def test_a_group_that_stops_early_does_not_cost_the_scheduled_steps(server, tmp_path, model):
    for until in (7, 2):
        with (
            mc.Checkpointer(tmp_path, remote_every=5, keep=1) as ckpt,
            mc.ReplicaGroup(ckpt, {"model": model}, save_every=5) as job,
        ):
            last = [step for step in islice(job.steps(20), until) if job.commit(model)][-1]
        assert committed(tmp_path) == [5, last]


def test_keys_and_threads_do_not_pile_up_and_saves_follow_the_schedule(server, ckpt, model):
    keys, threads = {}, set(threading.enumerate())
    with mc.ReplicaGroup(ckpt, {"model": model, "rng": mc.RNG()}, save_every=100) as job:
        for step in job.steps(250):
            torch.rand(1)
            job.commit(model)
            keys[step] = server.num_keys()
    assert min(keys[step] for step in range(230, 250)) <= keys[150] + 2  # A round is cleared after it ends.
    assert [each.step for each in ckpt.steps()][-3:] == [100, 200, 250]
    assert not {"mithril-group", "mithril-exchange", "mithril-keepers"} & {
        each.name for each in set(threading.enumerate()) - threads
    }


def test_much_private_state_draws_a_warning_and_fits_the_store_in_parts(server, ckpt, model):
    state = {"model": model, "queue": torch.zeros(3_000_000)}
    with pytest.warns(mc.CheckpointWarning, match="'queue'"), mc.ReplicaGroup(ckpt, state) as job:
        for _ in job.steps(2):
            state["queue"] += 1
            job.commit(model)
    board, data = GroupKeys(server), bytes(range(256)) * 50_000
    board.deposit(("name", 0), "state", data)
    assert board.withdraw(("name", 0), "state") == data and board.withdraw(("name", 1), "state") is None


def test_a_store_that_goes_silent_stops_the_group(server, monkeypatch, tmp_path, model):
    monkeypatch.setattr(store, "LEAST_SILENCE_S", 0)
    with subprocess.Popen([*MITHRIL, "store", "--port", "0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            monkeypatch.setenv(*process.stdout.readline().strip().split("="))
            with (
                pytest.raises(mc.GroupStopped, match="no answer"),
                mc.Checkpointer(tmp_path) as ckpt,
                mc.ReplicaGroup(ckpt, {"model": model}, stuck_after=2) as job,
            ):
                for step in job.steps(1000):
                    if step == 3:
                        process.send_signal(signal.SIGSTOP)
                    job.commit(model)
        finally:
            process.kill()


def test_a_store_listens_only_where_it_is_told_and_says_when_it_cannot():
    server = store.serve()
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == server.port] == ["127.0.0.1"]
    with pytest.raises(mc.InvalidArgument, match="free port"):
        store.serve(port=server.port)
