"""Advice about a Checkpointer's options and calls, followed until the right step is stored or restored."""

import os
import signal
import socket
import time
import warnings
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist

import mithril_ckpt as mc
from mithril_ckpt.format import paths
from mithril_ckpt.restore import pinning
from mithril_ckpt.save import agent_session
from mithril_ckpt.tiers import serving
from mithril_ckpt.tiers.root import Root
from tests.advice.following import refused, stores
from tests.support.agents import agent_of, eventually, freeze, kill
from tests.support.commands import attempt, mithril
from tests.support.runs import (
    NEVER,
    assert_holds,
    committed,
    flip_bit,
    piece_folder,
    restore_and_check,
    save_steps,
    state_at,
)

HOUR = timedelta(hours=1)
pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.mark.parametrize(
    ("wrong", "advice", "change"),
    [
        ({"local_every": 2}, "Give local_dir as well", {"local_dir": "disk"}),
        ({"keep_every": 4, "remote_every": 3}, "an int that divides keep_every", {"remote_every": 2}),
        ({"keep_every": 4, "remote_every": HOUR}, "an int that divides keep_every", {"remote_every": 4}),
        ({"slots": 2, "remote_every": HOUR}, "slots=3", {"slots": 3}),
        ({"remote_every": 60.0}, "or a timedelta", {"remote_every": timedelta(seconds=60)}),
        ({"local_dir": "run/disk"}, "each tier its own folder", {"local_dir": "disk"}),
        (
            {"storage_options": {"a": {1}}},
            "Use strings, finite numbers, lists",
            {"storage_options": {"a": [1]}},
        ),
    ],
)
def test_an_option_is_changed(wrong, advice, change):
    with refused(advice):
        mc.Checkpointer("run", **wrong)
    stores("run", **wrong | change)


@pytest.mark.parametrize(
    ("name", "wrong", "advice", "right"),
    [
        ("MITHRIL_LOG_INTERVAL", "off", "0 for no log", "0"),
        ("MITHRIL_METRICS", "yes", "Unset it", None),
        ("MITHRIL_START_AGENT", "yes", r"1 \(start one\)", "1"),
        ("MITHRIL_COPY_THREADS", "auto", "whole number from 1", "1"),
        ("MITHRIL_SOCKET_DIR", f"{os.devnull}/sockets", "Set MITHRIL_SOCKET_DIR", "{sockets}"),
    ],
)
def test_a_variable_is_changed(monkeypatch, sockets, name, wrong, advice, right):
    monkeypatch.setenv(name, wrong)
    with refused(advice):
        stores("run")
    monkeypatch.setenv(name, right.format(sockets=sockets)) if right else monkeypatch.delenv(name)
    stores("run")


def test_metrics_get_a_free_address(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("MITHRIL_METRICS", str(taken.getsockname()[1]))
        with mc.Checkpointer("run") as ckpt:
            save_steps(ckpt, [1]).wait()
            eventually(lambda: "Set a free address" in mithril("status", "run", "--json"))
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = free.getsockname()
        monkeypatch.setenv("MITHRIL_METRICS", str(address[1]))
        with mc.Checkpointer("run"):
            agent = psutil.Process(agent_of().pid)
            eventually(lambda: address in [each.laddr for each in agent.net_connections()])


@pytest.mark.skipif(os.geteuid(), reason="only root can give a folder away")
def test_sockets_go_to_a_folder_of_ones_own(monkeypatch, sockets):
    os.mkdir("theirs")
    os.chown("theirs", 12345, -1)
    monkeypatch.setenv("MITHRIL_SOCKET_DIR", "theirs")
    with refused("a folder of yours"):
        stores("run")
    monkeypatch.setenv("MITHRIL_SOCKET_DIR", str(sockets))
    stores("run")


def test_a_used_root_is_restored_from_or_left_and_a_step_is_saved_again_after_a_rollback():
    with mc.Checkpointer("run") as ckpt:
        save_steps(ckpt, [1, 2])
    with refused("Open a new one"):
        save_steps(ckpt, [3])
    with mc.Checkpointer("run") as ckpt:
        with refused(r"Call restore\(\) before the first save\(\), or choose a new root"):
            save_steps(ckpt, [3])
        stores("new")
        assert restore_and_check(ckpt).step == 2
        save_steps(ckpt, [3])
        with refused(r"to go back, call restore\(step=...\)"):
            save_steps(ckpt, [2], salt=1)
        ckpt.restore(state_at(0), step=1)
        save_steps(ckpt, [2], salt=1).wait()
        with refused(r"in epochs \[2\]: pass epoch="):
            mc.load("run", 3)
        assert_holds(mc.load("run", 3, epoch=2), 3)
        assert_holds(mc.load("run"), 2, salt=1)
        assert restore_and_check(ckpt, 3, epoch=2).epoch == 2
    with refused(r"such as \['step'\]"):
        mc.load("run", keys="step")
    assert mc.load("run", keys=["step"]) == {"step": 2}


def load_elsewhere(root):
    """With a socket folder of its own, as on another machine."""
    with TemporaryDirectory() as sockets, patch.dict(os.environ, MITHRIL_SOCKET_DIR=sockets):
        return mc.load(root)


@pytest.mark.parametrize(
    ("advice", "follow"),
    [(r"at close\(\)", mc.Checkpointer.close), ("`mithril flush", lambda _: mithril("flush", "run"))],
)
@pytest.mark.parametrize("local", [{}, {"local_dir": "disk"}])
def test_a_step_is_brought_to_the_root_for_load(advice, follow, local):
    with mc.Checkpointer("run", remote_every=NEVER, **local) as ckpt:
        save_steps(ckpt, [1]).wait()
        with refused(advice):
            load_elsewhere("run")
        follow(ckpt)
        assert_holds(load_elsewhere("run"), 1)


def test_a_job_is_served_for_load(monkeypatch):
    monkeypatch.setenv("MITHRIL_HOST", "127.0.0.1")
    with mc.Checkpointer("run", remote_every=NEVER) as ckpt, refused("needs serve=True"):
        save_steps(ckpt, [1]).wait()
        load_elsewhere("run")
    with mc.Checkpointer("served", remote_every=NEVER, serve=True) as ckpt:
        save_steps(ckpt, [1]).wait()
        eventually(lambda: serving.current(Root.at("served")))
        assert_holds(load_elsewhere("served"), 1)


def test_a_step_is_flushed_from_the_disk_of_a_node_that_restarted():
    with suppress(KeyError), mc.Checkpointer("run", local_dir="disk", remote_every=NEVER) as ckpt:
        save_steps(ckpt, [1]).wait()
        freeze(pid := agent_of().pid)
        raise KeyError
    kill(pid)
    with refused("`mithril flush ROOT`.*--local-dir"):
        mc.load("run")
    assert "--local-dir" in attempt("flush", "run").err
    mithril("flush", "run", "--local-dir", "disk")
    assert_holds(mc.load("run"), 1)


def test_a_step_is_bound_for_the_tier_that_is_waited_for():
    with mc.Checkpointer("run", local_dir="disk", local_every=4, remote_every=4) as ckpt:
        handle = save_steps(ckpt, [1])
        for tier in ("local", "remote"):
            with refused("its schedule, or pass durable=True"):
                handle.wait(tier)
        for handle in save_steps(ckpt, [2], durable=True), save_steps(ckpt, [4]):
            handle.wait("local")
            handle.wait("remote")
        assert committed("run") == [2, 4]


def test_a_wait_for_a_local_tier_that_is_not_there_asks_for_local_dir():
    with mc.Checkpointer("run") as ckpt, refused("local_dir"):
        save_steps(ckpt, [1], durable=True).wait("local")
    with mc.Checkpointer("run", local_dir="disk") as ckpt:
        restore_and_check(ckpt)
        save_steps(ckpt, [2]).wait("local")
        assert "local" in ckpt.steps()[-1].tiers


@pytest.mark.parametrize("end", [ExitStack.enter_context, lambda stack, ckpt: stack.callback(ckpt.close)])
def test_a_checkpointer_is_ended_in_good_order(end):
    with pytest.warns(mc.CheckpointWarning, match=r"Use `with`, or call close\(\)"):
        mc.Checkpointer("run")
    with warnings.catch_warnings(record=True, action="always") as caught:
        with ExitStack() as stack:
            end(stack, ckpt := mc.Checkpointer("run", remote_every=NEVER))
            save_steps(ckpt, [1])
        del ckpt
    assert not caught and committed("run") == [1]


def test_a_newer_step_is_pinned_while_retention_deletes_an_older(monkeypatch):
    monkeypatch.setattr(pinning, "_RETENTION_WAIT_S", 0)
    with mc.Checkpointer("run") as ckpt:
        save_steps(ckpt, [1, 2]).wait()
        root = Root.at("run")
        root.store.put(paths.notice(root.committed()[0], "0" * 16), b"")
        with refused("Pin a newer step"):
            ckpt.pin(1, "best")
        ckpt.pin(2, "best")
    assert_holds(mc.load("run", "best"), 2)


def test_a_pins_name_is_freed_changed_or_shortened():
    with mc.Checkpointer("run") as ckpt:
        save_steps(ckpt, [1, 2])
        ckpt.pin(1, "best")
        with refused("Unpin it first, or choose another name"):
            ckpt.pin(2, "best")
        ckpt.pin(2, "better")
        ckpt.unpin("best")
        ckpt.pin(2, "best")
        with refused("shorten it"):
            ckpt.pin(2, "é" * 100)
        ckpt.pin(2, "é" * 10)
    for name in ("best", "better", "é" * 10):
        assert_holds(mc.load("run", name), 2)


@pytest.mark.filterwarnings("ignore:.*old steps cannot be deleted")
@pytest.mark.parametrize(
    ("follow", "kept"),
    [(lambda ckpt: ckpt.unpin("best"), [3]), (lambda ckpt: ckpt.pin(1, "best"), [1, 3])],
    ids=["remove", "replace"],
)
def test_a_damaged_pin_is_mended_and_retention_goes_on(follow, kept):
    with mc.Checkpointer("run", keep=1) as ckpt:
        save_steps(ckpt, [1]).wait()
        ckpt.pin(1, "best")
        Path("run/pins/pin-best/zarr.json").write_text("{")
        save_steps(ckpt, [2]).wait()
        with refused("Remove or replace the pin"):
            mc.load("run", "best")
        follow(ckpt)
        save_steps(ckpt, [3])
    assert committed("run") == kept


def parts(step=0):
    return [{key: torch.full([1 << 20], step)} for key in ("damaged", "intact")]


@pytest.mark.filterwarnings("ignore:restored the older")
@pytest.mark.parametrize(
    ("advice", "follow"),
    [
        ("all keys in one call", lambda ckpt, first, second: ckpt.restore(first | second)),
        ("each call an older step", lambda ckpt, *both: [ckpt.restore(part, 1) for part in both]),
    ],
)
def test_the_parts_of_a_state_come_from_one_step(advice, follow):
    with mc.Checkpointer("run") as ckpt:
        for step in (1, 2):
            ckpt.save(step, parts(step)[0] | parts(step)[1])
    flip_bit(piece_folder("run", 2) / "c" / "0")
    with mc.Checkpointer("run") as ckpt:
        damaged, intact = parts()
        ckpt.restore(intact)
        with refused(advice):
            ckpt.restore(damaged)
        with refused(r"Restore \['damaged'\] again"):
            ckpt.save(3, damaged | intact)
        follow(ckpt, damaged, intact)
        ckpt.save(2, damaged | intact)
    assert [tensor.unique().tolist() for tensor in mc.load("run").values()] == [[1], [1]]


def test_the_second_part_is_given_its_step():
    with mc.Checkpointer("run") as ckpt:
        save_steps(ckpt, [1, 2])
        weights, step = {"weights": None}, {"step": None}
        ckpt.restore(weights, 1)
        with pytest.warns(mc.CheckpointWarning, match="Is step= missing"):
            ckpt.restore(step)
        ckpt.restore(step, step=1)
    assert_holds(weights | step, 1)


def test_a_job_that_lost_the_first_claim_takes_the_run_over():
    with mc.Checkpointer("run") as late:
        late.restore(state_at(0))
        with mc.Checkpointer("run") as early:
            save_steps(early, [1])
        with refused(r"call restore\(\) again to take the run over"):
            save_steps(late, [1], salt=1)
        assert restore_and_check(late).step == 1
        save_steps(late, [2], salt=1)
    assert_holds(mc.load("run"), 2, salt=1)


@pytest.mark.parametrize("node", ["same", "other"])
def test_a_job_that_was_taken_over_takes_the_run_back(monkeypatch, node):
    monkeypatch.setenv("MITHRIL_NODE", "same")
    with mc.Checkpointer("run") as old:
        save_steps(old, [1]).wait()
        monkeypatch.setenv("MITHRIL_NODE", node)
        with mc.Checkpointer("run") as new:
            restore_and_check(new)
            save_steps(new, [2], salt=1)
        with refused(r"call restore\(\) to take the run back"):
            save_steps(old, [2]).wait()
        assert restore_and_check(old, salt=1).step == 2
        save_steps(old, [3])
    assert_holds(mc.load("run"), 3)


def test_a_new_checkpointer_sees_the_step_of_one_that_went_away():
    Path("disk").touch()
    with suppress(KeyError), mc.Checkpointer("run", local_dir="disk/local", remote_every=NEVER) as ckpt:
        handle = save_steps(ckpt, [1])
        handle.wait("memory")
        raise KeyError
    with refused(r"open a new Checkpointer and see steps\(\)"):
        handle.wait("local")
    with mc.Checkpointer("run") as ckpt:
        assert [step.step for step in ckpt.steps()] == [1]
        restore_and_check(ckpt)


def test_a_stopped_agent_is_given_more_time_or_continued_for_a_new_checkpointer():
    with refused("not stopped, then open a new Checkpointer"), mc.Checkpointer("run", timeout=2) as ckpt:
        ckpt.reserve(state_at(0))
        save_steps(ckpt, [1]).wait(timeout=60)
        freeze(pid := agent_of().pid)
        handle = save_steps(ckpt, [2])
        with refused("Raise the timeout"):
            handle.wait(timeout=0)
        os.kill(pid, signal.SIGCONT)
        handle.wait(timeout=60)

        freeze(pid)
        with patch.object(agent_session, "_START_TIMEOUT_S", 0):
            ckpt.restore(state_at(0))
    os.kill(pid, signal.SIGCONT)
    with mc.Checkpointer("run") as ckpt:
        assert restore_and_check(ckpt).step == 2
        save_steps(ckpt, [3])
    assert_holds(mc.load("run"), 3)


def test_calls_that_need_a_group_work_after_join():
    with mc.Checkpointer("run") as ckpt:
        calls = [lambda: ckpt.fence(1), lambda: ckpt.watch(print).close(), lambda: ckpt.log_fault(1, "lost")]
        for call in calls:
            with refused(r"call join\(\) first"):
                call()
        store = dist.HashStore()
        with refused(r"such as \[0, 1\]"):
            ckpt.join(store, replica=0, members=1, generation=0)
        ckpt.join(store, replica=None, members=[0], generation=0)
        with refused("Join as a replica first"):
            save_steps(ckpt, [1])
        ckpt.join(store, replica=0, members=[0], generation=0)
        save_steps(ckpt, [1]).wait()
        with refused(r"Give seconds, as time.time\(\) does"):
            ckpt.log_fault(1, "lost", at=1000 * time.time())
        ckpt.log_fault(1, "lost", at=time.time())
        for call in calls:
            call()
    assert_holds(mc.load("run"), 1)
    assert "lost" in mithril("report", "run", "--json")


def test_absent_replicas_are_fenced_and_the_fenced_join_a_newer_generation():
    store = dist.HashStore()
    with mc.Checkpointer("run") as absent, mc.Checkpointer("run", timeout=2) as present:
        present.join(store, replica=0, members=[0, 1], generation=0)
        with refused("Fence them, and join a new generation without them"):
            save_steps(present, [1])
        present.fence(1)
        present.join(store, replica=0, members=[0], generation=1)
        save_steps(present, [1]).wait(timeout=60)
        assert_holds(mc.load("run"), 1)

        absent.join(store, replica=1, members=[0, 1], generation=0)
        with refused("join a newer generation"):
            save_steps(absent, [2])
        for replica, ckpt in enumerate((present, absent)):
            ckpt.join(store, replica=replica, members=[0, 1], generation=2)
        for handle in [save_steps(ckpt, [2]) for ckpt in (present, absent)]:
            handle.wait(timeout=60)
    assert_holds(mc.load("run"), 2)
