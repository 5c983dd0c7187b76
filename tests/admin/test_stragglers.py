"""From a trainer's reports of slow replicas, through its agent, to the commands and the metrics."""

import socket
from urllib.request import ProxyHandler, build_opener

import pytest
import torch.distributed as dist
from prometheus_client.parser import text_string_to_metric_families

import mithril_ckpt as mc
from mithril_ckpt.checkpointer import reporter_of
from tests.admin.test_event_log import stored
from tests.agent.test_metrics import listeners
from tests.support.agents import eventually
from tests.support.commands import mithril, mithril_json
from tests.support.runs import save_steps

ODD_NODE = '[red]"gpu\n\x1b\\7'
LONG_S = 100.0  # So that it counts as slow for longer than any test takes.


def listed(command, root):
    found = mithril_json(command, root)["stragglers"]
    return [
        tuple(each[key] for key in ("replica", "node", "factor", "lost_s", "still_slow")) for each in found
    ]


def metrics(port):
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as reply:
        families = list(text_string_to_metric_families(reply.read().decode()))
    return {
        (sample.name.split("_")[2], sample.labels["replica"], sample.labels["replica_node"]): sample.value
        for family in families
        for sample in family.samples
        if "straggler" in sample.name
    }


def test_stragglers_are_named_with_their_cost_until_they_go(tmp_path, monkeypatch):
    reserved = socket.create_server(("127.0.0.1", 0))
    port = reserved.getsockname()[1]
    monkeypatch.setenv("MITHRIL_METRICS", str(port))
    monkeypatch.setenv("MITHRIL_LOG_INTERVAL", "3600")
    with reserved, mc.Checkpointer(tmp_path) as ckpt:
        ckpt.join(dist.HashStore(), replica=0, members=[0], generation=0)
        save_steps(ckpt, [1]).wait()
        assert listed("status", tmp_path) == [] and "Stragglers" not in mithril("report", tmp_path)
        for replica, node, factor in ((2, ODD_NODE, 4.0), (1, "b", 2.5), (2, ODD_NODE, 5.0)):
            reporter_of(ckpt).straggled(replica, node, factor, LONG_S)
        both = [(2, ODD_NODE, 5.0, 2 * LONG_S, True), (1, "b", 2.5, LONG_S, True)]
        eventually(lambda: listed("status", tmp_path) == both)
        assert listed("report", tmp_path) == both
        eventually(lambda: [len(page.stragglers) for page in stored(tmp_path) if page] == [2])
        for command in ("status", "report"):
            (row,) = (line for line in mithril(command, tmp_path).splitlines() if "replica 2" in line)
            assert '[red]"gpu\\n\\x1b\\7  5.0x' in row and "3.3 min" in row and row.endswith("still slow")
        reserved.close()
        eventually(lambda: ("127.0.0.1", port) in listeners())
        lost = {("lost", "2", ODD_NODE): 2 * LONG_S, ("lost", "1", "b"): LONG_S}
        assert metrics(port) == lost | {("factor", "2", ODD_NODE): 5.0, ("factor", "1", "b"): 2.5}

        ckpt.log_fault(2, "too slow")
        ckpt.log_recovery()
        eventually(lambda: [each[-1] for each in listed("status", tmp_path)] == [False, True])
        assert metrics(port) == lost | {("factor", "1", "b"): 2.5}
    eventually(lambda: not any(each[-1] for each in listed("report", tmp_path)))
    found = mithril_json("report", tmp_path)
    assert found["seconds"]["stragglers"] > 0 and "Stragglers" in mithril("report", tmp_path)
    assert sum(found["seconds"].values()) == pytest.approx(found["wall_s"])


def test_pages_stay_small_however_many_reports_and_stragglers_there_are(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        ckpt.join(dist.HashStore(), replica=0, members=[0], generation=0)
        save_steps(ckpt, [1])
        for replica in [7] * 1000 + list(range(300)):
            reporter_of(ckpt).straggled(replica, "a", 3.0, 0.5)
    eventually(lambda: sorted(len(page.stragglers) for page in stored(tmp_path) if page) == [44, 256])
    assert all(path.stat().st_size < 64_000 for path in tmp_path.glob("events/*/zarr.json"))
    found = listed("report", tmp_path)
    assert found[0] == (7, "a", 3.0, 500.5, False) and sum(each[3] for each in found) == 650
    assert "Those are 10 of 300 stragglers" in mithril("status", tmp_path)
