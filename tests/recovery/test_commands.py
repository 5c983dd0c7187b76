"""`mithril run`, the cluster recipe and the demo, as a user starts them."""

import os
import re
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import torch

import mithril_ckpt as mc
from mithril_ckpt.demo import replicas
from mithril_ckpt.recovery import store
from tests.recovery.jobs import MITHRIL
from tests.support.agents import eventually
from tests.support.processes import started
from tests.support.runs import committed

pytestmark = pytest.mark.usefixtures("sockets")
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "replicas.py")


def read_until(process, pattern):
    return next(match for line in process.stdout if (match := re.search(pattern, line)))


def test_mithril_run_refills_the_pool_and_the_example_finishes(tmp_path):
    with started([*MITHRIL, "run", "--replicas", "2", EXAMPLE, str(tmp_path), "--steps", "400"]) as run:
        victim = int(read_until(run, r"pid (\d+) is rank 0 of replica 1")[1])
        read_until(run, "step 100:")
        os.kill(victim, signal.SIGKILL)
        rest = run.stdout.read()
        assert run.wait() == 0, rest
    assert re.search(r"(?s)Fenced replica 1.*Restored replica 1.*step 400: .* replicas \[0, 1\]", rest), rest
    assert "starting a spare" in rest and "Traceback" not in rest and "terminate called" not in rest
    assert mc.load(tmp_path)["sched"]["last_epoch"] == 400


def test_a_script_that_fails_at_once_is_not_restarted_and_gets_its_arguments_as_given(tmp_path):
    script = tmp_path / "a script.py"
    script.write_text("import sys; print(sys.argv[1:]); sys.exit(7)")
    with started([*MITHRIL, "run", "--replicas", "1", str(script), "--spares", "$(x) y", "--help"]) as run:
        output = run.stdout.read()
        assert run.wait() == 7
    assert output.count("['--spares', '$(x) y', '--help']") == 1 and "before training" in output


def test_sigterm_reaches_every_rank(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import os, signal; os.write(1, b'%d\\n' % os.getpid()); signal.pause()")
    with started([*MITHRIL, "run", "--spares", "1", "--ranks-per-replica", "2", str(script)]) as run:
        ranks = [int(read_until(run, r"^\d+$")[0]) for _ in range(6)]
        run.terminate()
        assert run.wait() == 128 + signal.SIGTERM
    assert not any(map(psutil.pid_exists, ranks))


CROWD = """
import os, resource, socket, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))
host, port = os.environ["MITHRIL_STORE"].split(":")
clients = [socket.create_connection((host, int(port))) for _ in range(150)]
print("connected", flush=True)
open(sys.argv[1]).read()
"""
FEW_DESCRIPTORS = ["sh", "-c", 'ulimit -S -n 100 && exec "$@"', "sh", *MITHRIL]


@pytest.mark.parametrize("command", ["store", "run"])
def test_a_store_takes_more_clients_than_its_soft_descriptor_limit(tmp_path, command):
    (tmp_path / "script.py").write_text(CROWD)
    os.mkfifo(tmp_path / "gate")
    script = [str(tmp_path / "script.py"), str(tmp_path / "gate")]
    with ExitStack() as stack:
        options = ["--port", "0"] if command == "store" else ["--replicas", "1", *script]
        server = crowd = stack.enter_context(started([*FEW_DESCRIPTORS, command, *options]))
        if command == "store":
            address = read_until(server, "MITHRIL_STORE=(.*)")[1]
            crowd = stack.enter_context(started([sys.executable, *script], MITHRIL_STORE=address))
        read_until(crowd, "connected")
        assert eventually(lambda: psutil.Process(server.pid).num_fds() > 150)


STOPPING = """
import sys, torch, mithril_ckpt as mc
model = torch.nn.Linear(1, 1)
batches = iter(torch.utils.data.DataLoader(range(1 << 40), num_workers=1, multiprocessing_context="fork"))
with mc.Checkpointer(sys.argv[1]) as ckpt, mc.ReplicaGroup(ckpt, {"model": model}, save_every=1 << 40) as job:
    for step in job.steps(1 << 40):
        next(batches)
        if job.commit(model) and ckpt.should_stop(step):
            break
        if step == 100:
            print("training")
print("stopped at", step)
"""


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 128 + signal.SIGTERM), (signal.SIGUSR1, 0)])
def test_a_signal_to_the_launcher_stops_a_job_with_loader_workers_in_good_order(tmp_path, number, code):
    (tmp_path / "script.py").write_text(STOPPING)
    with started(
        [*MITHRIL, "run", "--replicas", "1", str(tmp_path / "script.py"), str(tmp_path / "run")]
    ) as run:
        read_until(run, "training")
        run.send_signal(number)
        step = int(read_until(run, r"stopped at (\d+)")[1])
        assert run.wait() == code
    assert committed(tmp_path / "run")[-1] == step


def test_a_preemption_during_a_resume_waits_until_the_loop_can_take_it(tmp_path):
    script, gate = tmp_path / "script.py", tmp_path / "gate"
    os.mkfifo(gate)
    held = f"if step == 6:\n            print('resumed', flush=True), open({str(gate)!r}).read()\n        "
    script.write_text(STOPPING.replace("next(batches)", f"{held}next(batches)"))
    with mc.Checkpointer(tmp_path / "run") as ckpt:
        ckpt.save(5, {"model": torch.nn.Linear(1, 1)})
    with started([*MITHRIL, "run", "--replicas", "1", str(script), str(tmp_path / "run")]) as run:
        read_until(run, "resumed")
        run.send_signal(signal.SIGUSR1)
        assert "will be passed on" in read_until(run, "SIGUSR1.*|ended with")[0]
        gate.write_text("")
        step = int(read_until(run, r"stopped at (\d+)")[1])
        assert run.wait() == 0
    assert committed(tmp_path / "run")[-1] == step


def test_each_replica_can_be_a_torchrun_job(tmp_path):
    server = store.serve()
    with ExitStack() as stack:
        jobs = []
        for replica in "01":
            # torchrun's own store would listen on every interface, so it is given one on loopback.
            rendezvous = store.serve()
            command = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-id=test"]
            command += [f"--rdzv-endpoint={store.address_of(rendezvous)}", "--rdzv-conf=is_host=false"]
            variables = {"MITHRIL_STORE": store.address_of(server), "MITHRIL_REPLICAS": "2"}
            variables |= {"MITHRIL_REPLICA": replica, "MITHRIL_NODE": replica, "GLOO_SOCKET_IFNAME": "lo"}
            variables |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
            command += ["--local-addr=127.0.0.1", EXAMPLE, str(tmp_path), "--steps", "5"]
            jobs.append((stack.enter_context(started(command, **variables)), rendezvous))
        outputs = [job.stdout.read() for job, _ in jobs]
        assert [job.wait() for job, _ in jobs] == [0, 0], outputs
    assert mc.load(tmp_path)["sched"]["last_epoch"] == 5


def test_the_demo_shows_a_timeline(tmp_path, capsys):
    assert replicas.show(tmp_path)
    kinds = re.findall(r"ms  (\w+)", capsys.readouterr().out)
    assert kinds == ["killed", "detected", "fenced", "restored", "continuing"]
