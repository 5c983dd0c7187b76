"""benchmarks/gpu.py: a rehearsal on the CPU, and its arithmetic on a clock that the test moves."""

import json
from types import SimpleNamespace

import pytest
import torch

import mithril_ckpt as mc
from benchmarks import gpu
from mithril_ckpt.errors import warn


@pytest.fixture(autouse=True)
def _one_thread():
    """At this size, more only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_a_rehearsal_takes_five_samples_of_every_row_and_gives_no_figure(tmp_path, capsys):
    gpu.main(["--rehearse", "--json", str(tmp_path / "figures.json")])
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures["finished"] and "rehearsal" in figures and "card" not in figures
    assert list(figures["rows"].values()) == [{"rehearsed": 5}] * 15
    assert list(figures["targets"].values()) == [{"rehearsed": 0}] * 5
    assert all(line.endswith(" rehearsed") for line in capsys.readouterr().out.splitlines()[1:])


def test_wrong_bytes_stop_it(monkeypatch):
    monkeypatch.setattr(gpu.Mithril, "restore", lambda self: None)
    with pytest.raises(RuntimeError, match="not the saved one"):
        gpu.main(["--rehearse"])


def test_a_warning_of_the_engine_fails_it(monkeypatch):
    monkeypatch.setattr(gpu, "measure", lambda *_: warn("Cannot pin"))
    with pytest.warns(mc.CheckpointWarning), pytest.raises(SystemExit, match="Cannot pin"):
        gpu.main(["--rehearse"])


@pytest.mark.parametrize(("free_gb", "has_a_billion"), [(79, True), (15, False)])
def test_the_model_has_a_billion_parameters_if_they_fit(monkeypatch, free_gb, has_a_billion):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_gb * 10**9, 0))
    monkeypatch.setattr(gpu, "available_bytes", lambda: 100 * 10**9)
    with torch.device("meta"):
        model = gpu.Transformer(gpu.Shape.fitting(None))
    assert (sum(parameter.numel() for parameter in model.parameters()) >= 10**9) == has_a_billion


class Timeline(gpu.Alone):
    """Stands for the training and its checkpointer. A backward pass takes 1 s, and a copy runs beside it."""

    def __init__(self, save_s, copy_s):
        self._save_s, self._copy_s, self._now_s, self._copied_s = save_s, copy_s, 0, 0
        self.device, self.optimizer = "cpu", SimpleNamespace(step=lambda: None)

    def backward(self):
        self._now_s += 1

    def save(self):
        self._now_s += self._save_s
        self._copied_s = self._now_s + self._copy_s

    def settle(self):
        self._now_s = max(self._now_s, self._copied_s)

    before_update = settle

    def mark(self):
        return self._now_s

    def seconds_between(self, first, last):
        return last - first


@pytest.mark.parametrize(("save_s", "copy_s", "step_s"), [(0, 0.9, 1), (0.02, 0.9, 1.02), (0, 1.3, 1.3)])
def test_a_step_is_charged_with_what_is_not_overlapped_and_no_more(save_s, copy_s, step_s):
    timeline = Timeline(save_s, copy_s)
    assert gpu.time_steps(timeline, timeline) == pytest.approx(step_s)


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        ([1.004, 1.005, 1.006, 1.005, 1.004], "met"),
        ([1.014, 1.015, 1.016, 1.015, 1.014], "missed"),
        ([0.98, 1.02, 0.99, 1.02, 1.0], "unresolved"),
    ],
)
def test_an_overhead_is_judged_only_if_the_noise_allows(tmp_path, ours, verdict):
    figures = gpu.Figures(tmp_path / "figures.json", {"parameters": 10**9})
    figures.judge_overhead("step", figures.add_overhead("step", ours, [1] * 5))
    (target,) = json.loads((tmp_path / "figures.json").read_text())["targets"].values()
    assert target["verdict"].startswith(verdict)
