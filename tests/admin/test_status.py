"""`mithril status`, on a node of the job and away from it."""

import json
import subprocess
import sys

import pytest

import mithril_ckpt as mc
from mithril_ckpt.tiers.root import Root
from tests.support import runs
from tests.support.agents import eventually
from tests.support.commands import attempt, mithril, mithril_json
from tests.support.proxy import FaultyProxy
from tests.support.s3 import SECRET_KEY


def steps(found):
    return {tier: (each["step"], each["source"]) for tier, each in found["tiers"].items()}


def risks(found):
    return {loss: (each["step"], each["steps"]) for loss, each in found["at_risk"].items()}


def test_a_job_on_two_nodes_from_start_to_close(launch, tmp_path, monkeypatch):
    root, job = tmp_path / "[red]run\x1b", launch.job("ab", MITHRIL_LOG_INTERVAL="0.1")
    job.call(runs.open_run, root, local_dir=tmp_path / "local", local_every=3, remote_every=4)
    job.call(runs.save_and_wait, range(1, 4), "peer")
    assert risks(mithril_json("status", root))["cluster"] == (None, 3)
    for span, tier in ((range(4, 5), "remote"), (range(5, 7), "local"), (range(7, 8), "peer")):
        job.call(runs.save_and_wait, span, tier)

    here = mithril_json("status", root)
    assert (here["state"], here["step"], here["agents"], here["unseen"]) == ("running", 7, ["a", "b"], [])
    assert steps(here) == {
        "memory": (7, "agent"),
        "peer": (7, "agent"),
        "local": (6, "storage"),
        "remote": (4, "storage"),
    }
    assert risks(here) == {"process": (7, 0), "node": (7, 0), "cluster": (4, 3)}
    assert here["tiers"]["remote"]["age_s"] >= here["tiers"]["memory"]["age_s"] > 0
    assert here["at_risk"]["cluster"]["seconds"] == pytest.approx(here["tiers"]["remote"]["age_s"])
    text = mithril("status", root)
    assert "[red]run\\x1b: running at step 7" in text and "step 4 (remote)" in text

    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("MITHRIL_SOCKET_DIR", str(tmp_path / "another machine"))
        eventually(lambda: steps(mithril_json("status", root)).get("peer") == (7, "log"))
        away = mithril_json("status", root)
    assert (away["state"], away["agents"], risks(away)) == ("running", [], risks(here))
    assert "no agent of the running job" in away["unseen"][0]

    job.call(runs.close_run)
    script = "import sys; sys.modules['torch'] = None; from mithril_ckpt.cli.main import main; main()"
    command = [sys.executable, "-c", script, "status", root, "--json"]
    closed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (closed["state"], steps(closed)) == ("closed", {"local": (7, "storage"), "remote": (7, "storage")})
    assert set(risks(closed).values()) == {(7, 0)}


@pytest.mark.filterwarnings("ignore::mithril_ckpt.CheckpointWarning")
def test_an_outage_shows_as_backlog_and_error_even_when_the_root_cannot_be_read(s3, tmp_path):
    url = f"{s3.url}/run"
    with FaultyProxy(s3.endpoint) as proxy:
        options = s3.through(proxy).options
        arguments = ["status", url, *(f"--storage-option={k}={json.dumps(v)}" for k, v in options.items())]
        with mc.Checkpointer(url, local_dir=tmp_path, storage_options=options) as ckpt:
            runs.save_steps(ckpt, [1]).wait()
            reply = 403, f"<Error><Code>Odd</Code><Message>{SECRET_KEY}</Message></Error>".encode()
            with proxy.outage(reply):
                handle = runs.save_steps(ckpt, [2, 3])
                handle.wait("local")
                found = eventually(lambda: (found := mithril_json(*arguments))["last_error"] and found)
            assert found["tiers"]["remote"]["backlog_steps"] == 2 and found["last_error"]["ongoing"]
            assert risks(found) == {"process": (3, 0), "node": (1, 2), "cluster": (1, 2)}
            assert "root cannot be read" in found["unseen"][0] and SECRET_KEY not in str(found)
            eventually(handle.done)
            eventually(lambda: not mithril_json(*arguments)["last_error"]["ongoing"])
        assert "Last error (remote" in mithril(*arguments)
        with proxy.outage("denied"):
            assert attempt(*arguments).status == 1
    store = Root.at(url, s3.options).store
    assert not any(SECRET_KEY.encode() in store.get(key, 1 << 20) for key in store.walk("events"))


@pytest.mark.parametrize("command", ["status", "report"])
def test_a_root_with_no_run_is_an_error_and_is_not_made(tmp_path, command):
    outcome = attempt(command, tmp_path / "typo")
    assert outcome.status == 1 and "does not exist" in outcome.err
    assert not (tmp_path / "typo").exists()
