import json
import random
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from torch.distributed import TCPStore

from benchmarks import coordinator
from benchmarks.rig import fitting, publishing, report, sandbox
from benchmarks.rig.job import Size
from benchmarks.rig.trainer import StandInShard
from benchmarks.rig.wiretap import Stream, take_request
from mithril_ckpt.fleet.protocol import predict
from mithril_ckpt.recovery.store import serve
from mithril_ckpt.threads import background
from tests.recipes.jobs import only_when_long

LADDER = [Size(4, 8), Size(16, 2), Size(4, 16), Size(8, 8), Size(8, 16), Size(16, 16)]
PHASES = ["start", "first save", "idle", "step", "save", "recovery", "restart", "restart from root"]


def start_rig(tmp_path, *arguments):
    if not sandbox.is_allowed():
        pytest.skip("this user may not make namespaces")
    command = [sys.executable, "-m", "benchmarks.rig", "--json", tmp_path / "rig.json", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes)


@pytest.mark.parametrize(
    ("size", "link"),
    [("2x1x2", "gloo"), pytest.param("3x2x2", "stand-in", marks=[pytest.mark.long, only_when_long])],
)
def test_a_tiny_job_goes_through_every_phase(tmp_path, size, link):
    rig = start_rig(tmp_path, size, "--link", link, "--steps", "2", "--idle-s", "0.1", "--timeout-s", "120")
    tables, log = rig.communicate()
    assert rig.returncode == 0, log
    assert "Restored replica 1 at step 7" in log and "| Target | Found | Verdict |" in tables
    (run,) = json.loads((tmp_path / "rig.json").read_text())
    phases = run["phases"]
    assert list(phases) == PHASES
    assert phases["step"]["with_idle"]["store requests"] >= run["size"][0]
    assert ("link bytes" in phases["step"]["counts"]) == (link == "gloo")
    assert phases["save"]["details"]["agent messages"]["Push"] and phases["save"]["counts"]["root requests"]
    assert phases["recovery"]["cpu_s"]["spare's rank"] > 0 and phases["recovery"]["cpu_s"]["store"] > 0
    assert "stream" not in phases["restart"]["details"]["root requests"]
    assert phases["restart from root"]["details"]["root requests"]["stream"] >= Size(*run["size"]).ranks


@pytest.mark.long
@only_when_long
def test_a_killed_rig_leaves_no_process(tmp_path):
    with start_rig(tmp_path, "2x1x1", "--idle-s", "200") as rig:
        assert any("first save" in line for line in rig.stderr)
        started = psutil.Process(rig.pid).children(recursive=True)
        rig.kill()
        rig.stderr.read()  # They all hold it.
    assert len(started) > 10
    for process in started:
        with suppress(psutil.NoSuchProcess):
            assert process.status() == psutil.STATUS_ZOMBIE or not process.cmdline()


@pytest.mark.parametrize("wrong", ["model", "seen", "generator"])
def test_a_stand_in_notices_a_wrong_value(wrong):
    shard = StandInShard(rank=3, replicas=1)
    for step in (1, 2, 3):
        shard.backward(0, step)
        shard.optimizer.step()
    shard.check(0, 3)
    state = shard.state
    {
        "model": lambda: state["model"][2].data[7].add_(1),
        "seen": lambda: state["seen"].add_(1),
        "generator": lambda: state["generator"].manual_seed(0),
    }[wrong]()
    with pytest.raises(AssertionError, match="after step 3"):
        shard.check(0, 3)


def test_store_requests_are_counted_as_the_server_gets_them():
    server, sent = serve(), bytearray()

    def pump(source, target, seen):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                seen += data
                target.sendall(data)

    def relay():
        with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", server.port)) as far:
            background("answers", pump, far, near, bytearray())
            pump(near, far, sent)
            far.shutdown(socket.SHUT_RDWR)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=relay)).start()
        store = TCPStore("127.0.0.1", listener.getsockname()[1], wait_for_workers=False)
        store.multi_set(["a/1", "b"], ["x" * 5000, ""])
        store.get("a/1")
        store.append("b", "y")
        store.compare_set("b", "y", "z")
        store.add("n", 1)
        store.multi_get(["b", "n"])
        store.delete_key("b")
        store.check(["b"])
        del store
        thread.join()

    # In small packets, of which some come twice and some out of turn.
    starts = [*range(0, len(sent), 7), *range(3, len(sent), 50)]
    draw = random.Random(0).random
    starts.sort(key=lambda start: start + 40 * draw())
    stream, unparsed, requests = Stream(2**32 - 100), bytearray(), []
    for start in starts:
        unparsed += stream.in_order((start - 100) % 2**32, bytes(sent[start : start + 7]))
        while unparsed and (request := take_request(unparsed)):
            requests.append(request)
    assert not unparsed
    assert requests == [
        *("validate", "ping", "multi_set a/*", "wait a/*", "get a/*", "append b", "compare_set b", "add n"),
        *("wait b", "multi_get b", "delete b", "check b"),
    ]


@pytest.mark.parametrize(
    "truth",
    [
        {"1": 5},
        {"1": 5, "replicas": 1},
        {"1": 5, "replica_ranks": 0.1},
        {"1": 5, "ranks": 0.02},
        {"1": 5, "ranks*replicas": 0.002},
        {"1": 5, "ranks^2": 1e-4},
    ],
    ids=str,
)
def test_a_fit_finds_how_a_noisy_cost_grows(truth):
    noise = random.Random(1).uniform
    points = [(s.ranks, s.replicas, predict(truth, s.ranks, s.replicas) * noise(0.97, 1.03)) for s in LADDER]
    assert predict(fitting.fit(points), 131_072, 128) == pytest.approx(predict(truth, 131_072, 128), rel=0.15)
    actual, predicted = fitting.held_out(points)
    assert actual == points[-1][2] and predicted == pytest.approx(actual, rel=0.25)


def test_a_slight_rise_is_not_carried_to_a_large_job():
    points = [(size.ranks, size.replicas, 5 + size.ranks / 2000) for size in LADDER]
    assert list(fitting.fit(points)) == ["1"]


def made_up_model(requests, store_s):
    def phase(size):
        counts = {"store requests": requests(size), "store bytes": 100 * requests(size)}
        slowdown = {Size(16, 16): 3, Size(4, 8): 0.5}.get(size, 1)
        cpu_s = {"store": store_s(size) * slowdown, "other rank": 0.002 * slowdown}
        cpu_s["other agent"] = 0.01 * slowdown
        return {"counts": counts, "cpu_s": cpu_s, "yardstick_s": 1e-4 * slowdown}

    return report.Model(
        [
            {"size": size, "link": "gloo", "failure": None, "phases": dict.fromkeys(PHASES, phase(size))}
            for size in LADDER
        ]
    )


def test_targets_are_met_by_work_per_replica_and_missed_by_work_per_pair_of_ranks():
    frugal = made_up_model(lambda size: 3 * size.replicas, lambda size: 1e-4 * size.replicas)
    assert [met for *_, met in frugal.targets(1024)] == [True] * 5
    lavish = made_up_model(lambda size: size.ranks**2, lambda size: 1e-8 * size.ranks**2)
    assert [met for *_, met in lavish.targets(1024)] == [False] * 5
    assert "2.7 s, store (modelled)" in report.verdicts(lavish.targets(1024))


def test_the_coefficients_that_are_written_are_the_fitted_ones():
    model, written = made_up_model(lambda size: 1, lambda size: 1e-4 * size.replicas), {}
    exec(publishing.costs_source(model), written)
    assert written["MOST_RANKS_MEASURED"] == 2048
    assert predict(written["CPU_SECONDS"]["recovery"]["store"], 131_072, 128) == pytest.approx(0.0128)


def test_the_coordinator_is_measured_apart_and_counts_in_a_recovery():
    (spent_s,) = coordinator.measure(80, samples=1)
    model = made_up_model(lambda size: 1, lambda size: 1e-4)
    model.coordinating_s = spent_s / 80
    modelled_s = model.cpu_s("recovery", 8000, 1000)["coordinator's agent"]
    assert spent_s > 0 and modelled_s == pytest.approx(0.01 + 100 * spent_s, rel=0.01)
