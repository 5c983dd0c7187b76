"""The agent's Prometheus endpoint, read with Prometheus's own parser."""

import socket
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import mithril_ckpt as mc
from mithril_ckpt.wire.local_agents import metrics_address
from tests.support.agents import agent_of, eventually
from tests.support.commands import mithril_json
from tests.support.runs import save_steps


def listeners():
    connections = psutil.Process(agent_of().pid).net_connections("inet")
    return [tuple(each.laddr) for each in connections if each.status == psutil.CONN_LISTEN]


def test_nothing_listens_unless_asked(tmp_path):
    with mc.Checkpointer(tmp_path) as ckpt:
        save_steps(ckpt, [1]).wait()
        assert listeners() == []


def test_metrics_wait_for_their_port_and_listen_on_loopback_alone(tmp_path, monkeypatch):
    root, taken = tmp_path / 'a "run"\n\\', socket.create_server(("127.0.0.1", 0))
    port = taken.getsockname()[1]
    monkeypatch.setenv("MITHRIL_METRICS", str(port))
    with taken, mc.Checkpointer(root, remote_every=2) as ckpt:
        save_steps(ckpt, [1, 2]).wait()
        save_steps(ckpt, [3], metrics={'a "b"\n\\': 0.5, "note": "text"}).wait()
        assert "MITHRIL_METRICS" in eventually(lambda: mithril_json("status", root)["last_error"])["message"]
        taken.close()
        assert eventually(listeners) == [("127.0.0.1", port)]
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as reply:
            families = list(text_string_to_metric_families(reply.read().decode()))
        stats = ckpt.stats()
    samples = [sample for family in families for sample in family.samples]
    values = {(sample.name, sample.labels.get("tier")): sample.value for sample in samples}
    assert {sample.labels["root"] for sample in samples} == {str(root)}
    assert (values["mithril_complete_step", "memory"], values["mithril_complete_step", "remote"]) == (3, 2)
    assert values["mithril_backlog_steps", "remote"] == values["mithril_failures_total", "remote"] == 0
    assert values["mithril_held_bytes", None] == stats["slot_bytes"]
    assert values["mithril_stall_seconds_total", None] >= stats["save_seconds"]
    (given,) = [sample for sample in samples if sample.name == "mithril_step_metric"]
    assert (given.labels["name"], given.value, values["mithril_step_healthy", None]) == ('a "b"\n\\', 0.5, 1)
    manual = (Path(__file__).parents[2] / "docs/reference/monitoring.md").read_text()
    assert [name for name, _ in values if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("9464", "127.0.0.1"),
        ("localhost:9464", "127.0.0.1"),
        ("127.0.0.2:9464", "127.0.0.2"),
        ("[::1]:9464", "::1"),
    ],
)
def test_addresses(monkeypatch, text, address):
    monkeypatch.setenv("MITHRIL_METRICS", text)
    assert metrics_address() == (address, 9464)


@pytest.mark.parametrize("text", [":9464", "0:9464", "*:9464", "name:9464", "0", "70000", "yes", "::1:9464"])
def test_an_address_that_could_mean_more_than_it_says_is_refused(monkeypatch, text):
    monkeypatch.setenv("MITHRIL_METRICS", text)
    with pytest.raises(mc.InvalidArgument, match="MITHRIL_METRICS"):
        metrics_address()


def test_the_trainer_hears_of_a_bad_address(tmp_path, monkeypatch):
    monkeypatch.setenv("MITHRIL_METRICS", "yes")
    with pytest.raises(mc.InvalidArgument, match="MITHRIL_METRICS"):
        mc.Checkpointer(tmp_path)
