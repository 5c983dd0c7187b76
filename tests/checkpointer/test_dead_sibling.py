"""SIGTERM to a rank that is blocked in native code, under a real torchrun or by hand."""

import re
import signal
import sys
from contextlib import ExitStack, contextmanager

import pytest

import mithril_ckpt as mc
from mithril_ckpt.recovery import store
from tests.support.agents import eventually
from tests.support.netns import loopback_only
from tests.support.processes import started
from tests.support.runs import committed

# A dead NCCL collective never returns and runs no signal handler. Gloo's would raise, so a mutex stands in.
PRELUDE = """
import ctypes, os, signal, sys, threading, time, torch, torch.distributed as dist, mithril_ckpt as mc
libc, root, case = ctypes.CDLL(None), sys.argv[1], sys.argv[2]
def say(text):
    os.write(1, f"{text}\\n".encode())
def block(seconds=1 << 30, libc=libc):
    mutex, until = ctypes.create_string_buffer(64), (ctypes.c_long * 2)(int(time.time()) + seconds, 0)
    libc.pthread_mutex_lock(mutex)
    say("blocked")
    libc.pthread_mutex_timedlock(mutex, until)
def await_sibling_exit():
    sibling = int(store.get("pid"))
    while "zombie" not in os.popen(f"cat /proc/{sibling}/status 2>/dev/null || echo zombie").read():
        time.sleep(0.05)
dist.init_process_group("gloo")
rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
"""

CRASHES = """
def keep_busy():  # An overlapped snapshot is not handed over while a write to it could be running.
    until = time.monotonic() + 5
    while time.monotonic() < until:
        torch.ones(1 << 22).sin()
weight = torch.nn.Parameter(torch.zeros(1 << 16))
optimizer = torch.optim.SGD([weight], lr=1)
state = {"weight": weight, "optim": optimizer}
with mc.Checkpointer(root, remote_every=1 << 40, overlap=case == "raises") as ckpt:
    for step in range(1, 100):
        if step == 4:
            if rank < dist.get_world_size() - 1:
                if case == "raises":
                    threading.Thread(target=keep_busy).start()
                store.set(f"blocked {rank}", "")
                block()
            store.wait([f"blocked {other}" for other in range(rank)])
            say("crashing")
            if case == "raises":
                raise ZeroDivisionError
            os.kill(os.getpid(), signal.SIGKILL)
        weight.grad = -torch.ones_like(weight)
        optimizer.step()
        if case != "never saves":
            ckpt.save(step, state)
        assert not ckpt.should_stop(step)
"""

STOPS = """
with mc.Checkpointer(root, remote_every=1 << 40) as ckpt:
    for step in range(1, 1 << 40):
        dist.barrier()
        if step == 4 and rank == 0 and case == "before":
            block(6, ctypes.PyDLL(None))
        ckpt.save(step, {"step": step})
        if ckpt.should_stop(step):
            break
        if step == 4 and rank == 0 and case == "after":
            say("training")
    if rank == 0 and case == "after":
        await_sibling_exit()
        block(6)
    store.set("pid", str(os.getpid()))
say(f"stopped at {step}")
"""


# Rank 1 goes first. Rank 0 has had SIGTERM, and then stands still with work left to do.
LEAVES = """
def linger():
    await_sibling_exit()
    signal.raise_signal(signal.SIGTERM)
    block(5)
with mc.Checkpointer(root, remote_every=1 << 40) as ckpt:
    assert not ckpt.should_stop(0)
    if case != "killed after the first save":
        ckpt.save(1, {"step": 1}).wait("memory")
    if rank == 1:
        store.set("pid", str(os.getpid()))
    if rank == 0 and case != "finishes":
        linger()
    ckpt.save(2, {"step": 2})
    if rank == 1 and case != "finishes":
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 0 and case == "finishes":
        linger()
say("done")
"""


def torchrun(tmp_path, script, case):
    (tmp_path / "script.py").write_text(PRELUDE + script)
    words = ["--nproc-per-node=2", "--master-addr=127.0.0.1", tmp_path / "script.py", tmp_path / "run", case]
    command = loopback_only([sys.executable, "-m", "torch.distributed.run", *words])
    return started(command, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")


@contextmanager
def on_nodes(tmp_path, script, case, nodes):
    """A rank for each of `nodes`, at a store that outlives them as torchrun's does."""
    (tmp_path / "script.py").write_text(PRELUDE + script)
    server, command = store.serve(), [sys.executable, tmp_path / "script.py", tmp_path / "run", case]
    common = {
        "MASTER_ADDR": server.host,
        "MASTER_PORT": str(server.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(len(nodes)),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with ExitStack() as stack:
        ranks = []
        for rank, node in enumerate(nodes):
            ranks.append(stack.enter_context(started(command, RANK=str(rank), MITHRIL_NODE=node, **common)))
            stack.callback(ranks[-1].kill)
        yield ranks


@pytest.mark.parametrize("case", ["is killed", "raises"])
def test_a_blocked_rank_leaves_when_its_sibling_dies_and_the_saved_step_is_stored(tmp_path, case):
    """With overlap=True, which the rank that raises uses, the blocked one has yet to hand that step over."""
    with torchrun(tmp_path, CRASHES, case) as run:
        output = run.stdout.read()
    assert "blocked\n" in output and "crashing\n" in output, output
    assert "Leaving on SIGTERM: rank 1 has exited" in output and "forcefully exiting" not in output, output
    eventually(lambda: 3 in committed(tmp_path / "run"))
    assert (mc.load(tmp_path / "run")["weight"] == 3).all()


@pytest.mark.parametrize(
    ("nodes", "case"), [("ab", "is killed"), ("abb", "is killed"), ("aa", "never saves")]
)
def test_a_death_counts_on_another_node_too_and_before_the_first_save(tmp_path, nodes, case):
    finding = f"rank {len(nodes) - 1} has exited"
    with on_nodes(tmp_path, CRASHES, case, nodes) as (*blocked, victim):
        assert victim.wait(120) == -signal.SIGKILL
        for rank in blocked:
            assert "blocked\n" in rank.stdout
            rank.terminate()
        assert [rank.wait(60) for rank in blocked] == len(blocked) * [128 + signal.SIGTERM]
        said = [rank.stdout.read() for rank in blocked]
    # Whoever leaves later may name the one that left before it.
    assert all("has exited, and this rank is blocked" in one for one in said) and finding in "".join(said)


def test_a_long_native_call_in_a_healthy_job_still_ends_at_an_agreed_step(tmp_path):
    """It holds the GIL, and the others wait for it all that time."""
    with on_nodes(tmp_path, STOPS, "before", "aab") as ranks:
        assert "blocked\n" in ranks[0].stdout
        for rank in ranks:
            rank.terminate()
        assert [rank.wait(120) for rank in ranks] == [0, 0, 0]
        stops = {re.search(r"stopped at (\d+)", rank.stdout.read())[1] for rank in ranks}
    assert [*map(int, stops)] == committed(tmp_path / "run")


def test_a_sibling_that_has_stopped_and_exited_is_not_dead(tmp_path):
    with torchrun(tmp_path, STOPS, "after") as run:
        assert "training\n" in run.stdout
        run.terminate()
        output = run.stdout.read()
    (step,) = committed(tmp_path / "run")
    assert re.findall("blocked|stopped at .*", output) == [
        f"stopped at {step}",
        "blocked",
        f"stopped at {step}",
    ]


@pytest.mark.parametrize(
    ("nodes", "case"),
    [("aa", "finishes"), ("aa", "killed"), ("ab", "killed"), ("aa", "killed after the first save")],
)
def test_a_rank_stays_if_its_sibling_closed_or_left_a_step_for_it_to_complete(tmp_path, nodes, case):
    with on_nodes(tmp_path, LEAVES, case, nodes) as (slow, first):
        assert first.wait(120) == (0 if case == "finishes" else -signal.SIGKILL)
        output = slow.stdout.read()
        assert slow.wait(60) == 0 and "blocked\n" in output and "done\n" in output, output
    eventually(lambda: 2 in committed(tmp_path / "run"))


def test_an_event_loop_still_gets_its_signals_and_a_forked_worker_s_do_not_count():
    script = """if True:
    import asyncio, os, signal
    from mithril_ckpt.world import sigterm
    async def main():
        heard = asyncio.Queue()
        for number in (signal.SIGTERM, signal.SIGUSR2):
            asyncio.get_running_loop().add_signal_handler(number, heard.put_nowait, number.name)
        sigterm.count_arrivals()
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        os.waitpid(child, 0)
        for number in (signal.SIGUSR2, signal.SIGTERM):
            signal.raise_signal(number)
            print(await asyncio.wait_for(heard.get(), 60), sigterm.arrivals())
    asyncio.run(main())
    """
    with started([sys.executable, "-W", "ignore", "-c", script]) as process:
        assert process.stdout.read() == "SIGUSR2 0\nSIGTERM 1\n"
