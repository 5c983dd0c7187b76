"""The rows that count bytes and memory, at small sizes: never how fast anything is."""

import os
import subprocess
import sys

import msgspec
import pytest

from benchmarks import page
from mithril_ckpt.bench import runner
from mithril_ckpt.bench.results import BenchReport
from mithril_ckpt.bench.settings import DEFAULT_ROWS, GPT2_BYTES, BenchSettings

HUGE_PAGE_BYTES = 2 << 20


def measure(tmp_path, *options):
    """The comparisons by key, once they are known to reach the terminal and the page."""
    root, results, copy = tmp_path / "root", tmp_path / "bench.json", tmp_path / "performance.md"
    root.mkdir()
    command = [sys.executable, "-m", "mithril_ckpt", "bench", root, "--repeats=1", "--json", results]
    ran = subprocess.run([*command, *options], capture_output=True, text=True)
    assert (ran.returncode, os.listdir(root)) == (0, []), ran.stderr
    report = msgspec.json.decode(results.read_bytes(), type=BenchReport)
    found = {one.key: one for one in report.comparisons()}
    copy.write_text("".join(f"<!-- {key} -->\n<!-- end -->\n" for key in found))
    page.refresh(report, copy)
    for one in found.values():
        assert one.title in ran.stdout and page.markdown(one) in copy.read_text()
        assert one.unit != "s" or all(len(series.samples) >= 5 for series in one.series)
    return found


def test_a_frozen_base_is_stored_sent_and_held_once(tmp_path):
    found = measure(tmp_path, "--size=40MB", "--rows=frozen,frozen-peer")
    assert list(found) == ["frozen-stored", "frozen-snapshot", "frozen-memory", "frozen-sent"]
    for moved in (found["frozen-stored"], found["frozen-sent"]):
        size, (full, *frozen) = moved.state_bytes, moved.series
        assert all(size <= nbytes <= 1.05 * size for nbytes in full.samples)
        for series, check in zip(frozen, moved.checks, strict=True):
            assert series.first >= size and all(size / 100 <= n <= size / 50 for n in series.samples)
            assert check.value == pytest.approx(100 * sum(series.samples) / sum(full.samples))
    held = found["frozen-memory"]
    full, undeclared, declared, *private = (series.median for series in held.series)
    assert all(3 * size <= nbytes <= 3.05 * size + 6 * HUGE_PAGE_BYTES for nbytes in (full, undeclared))
    assert size <= declared <= 1.05 * size + 6 * HUGE_PAGE_BYTES
    assert held.checks[0].value == declared / size and len(private) == 3 and min(private) > 0


@pytest.mark.skipif(os.environ.get("MITHRIL_LONG") != "1", reason="it starts 5 processes with torch")
@pytest.mark.long
def test_a_follower_is_timed_for_the_models_bytes_alone(tmp_path):
    found = measure(tmp_path, "--size=3MB", "--rows=follow")
    delay, cost = found["follow"], found["follow-save"]
    ours, *bare = delay.series
    assert delay.nbytes == pytest.approx(1e6, rel=0.1) and min(ours.samples) > 0
    assert [check.value for check in delay.checks] == [ours.median / one.median for one in bare]
    alone, *followed = cost.series
    assert [check.value for check in cost.checks] == [one.median - alone.median for one in followed]


@pytest.mark.skipif(os.environ.get("MITHRIL_LONG") != "1", reason="it starts 8 trainers and 38 agents")
@pytest.mark.long
def test_parity_takes_less_memory_on_each_of_eight_nodes(tmp_path):
    found = measure(tmp_path, "--size=75MB", "--mix=large", "--rows=parity")
    for peers, word in ((1, "one"), (2, "two")):
        held, timed = found[f"parity-memory-{word}"], found[f"parity-time-{word}"]
        for series, copies in zip(held.series, (peers, peers / (8 - peers)), strict=False):
            least, slots = (2 + 2 * copies) * held.state_bytes, 2 + 2 * peers
            assert len(series.samples) == 8
            assert all(least <= n <= 1.02 * least + slots * HUGE_PAGE_BYTES for n in series.samples)
        assert timed.checks[0].value == timed.series[1].median / timed.series[0].median


def test_parity_is_skipped_where_its_nodes_do_not_fit_and_the_advice_fits(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "available_bytes", lambda: 3 * 10**9)  # A double of a small machine.
    (outcome,) = runner.run(BenchSettings(size_bytes=200_000_000, rows=("parity",)), str(tmp_path))
    assert (outcome.row, outcome.comparisons) == ("parity", [])
    assert "need 4.7 GB" in outcome.skipped[0] and "Give --size 26MB or less" in outcome.skipped[0]
    assert runner._no_room_for_parity(BenchSettings(size_bytes=26_000_000)) is None


def test_parity_runs_only_if_named_and_then_on_nodes_that_rounding_does_not_decide():
    assert "parity" not in DEFAULT_ROWS
    assert BenchSettings(GPT2_BYTES).node_bytes >= 256 << 20
