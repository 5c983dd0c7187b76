"""What agents must know of one job's steps when the next job restores."""

import mithril_ckpt as mc
from mithril_ckpt.format import paths
from mithril_ckpt.format.records import Commit
from mithril_ckpt.tiers.root import Root
from tests.support.agents import eventually, in_agents
from tests.support.rank_calls import fewest_copies_in_ram, restore_own, save_own
from tests.support.rules import snap
from tests.support.runs import NEVER, open_run, restore_and_check, save_and_wait

# The agent gets to step 2 only once a survey has begun, and has then answered or let go of the lock.
LATE_WITH_STEP_2 = """
import sys, threading

if "mithril_ckpt.agent" in sys.orig_argv:
    from mithril_ckpt.agent.agent import Agent
    from mithril_ckpt.agent.trainer_session import TrainerSession

    surveyed, filled, list_pieces = threading.Event(), TrainerSession._filled, Agent.list_pieces

    def late(session, message):
        if message.status.snapshot.step == 2:
            open({marker!r}, "w").close()
            surveyed.wait()
        filled(session, message)

    def survey(agent, request):
        with agent.lock:
            if request.tier == "memory":
                surveyed.set()
            return list_pieces(agent, request)

    TrainerSession._filled, Agent.list_pieces = late, survey
"""


def test_a_restore_sees_the_step_that_a_dead_trainer_left_in_its_socket(tmp_path, monkeypatch, launch):
    root, marker = tmp_path / "run", tmp_path / "held back"
    in_agents(monkeypatch, tmp_path, LATE_WITH_STEP_2.format(marker=str(marker)))
    with mc.Checkpointer(root, remote_every=NEVER) as ckpt:  # It starts the agent.
        dead = launch.process()
        dead.call(open_run, root, remote_every=NEVER)
        dead.call(save_and_wait, [1])
        dead.call(save_and_wait, [2], None)
        eventually(marker.exists)
        dead.kill()
        assert restore_and_check(ckpt).step == 2


def test_a_scheduled_step_counts_as_one_on_a_node_that_was_only_given_a_copy(tmp_path, launch):
    options = {"local_dir": tmp_path / "nvme", "local_every": 1, "remote_every": NEVER}
    first = launch.job("ab")
    first.call(open_run, tmp_path / "run", **options)
    first.call(save_own, [1], "peer")
    first[1].kill_node()
    first[0].kill()
    second = launch.job("ac")
    second.call(open_run, tmp_path / "run", **options)
    second.call(restore_own)
    eventually(lambda: second[0].call(fewest_copies_in_ram) == 2)
    second[1].call(save_own, [2])  # Node c joins the job, and the crash has it store the copies.
    second.kill()
    disk = Root.at(eventually(lambda: next(tmp_path.glob("nvme/c/*/commits"), None)).parent)
    assert not eventually(lambda: disk.record(paths.commit(snap(1)), Commit)).extra
