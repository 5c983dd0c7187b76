"""The code in the README and the quickstart runs, and links between pages lead somewhere."""

import os
import re
from pathlib import Path

import pytest
import torch

import mithril_ckpt as mc
from tests.support.runs import Training, committed

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/**/*.md"))]
pytestmark = pytest.mark.filterwarnings("ignore:save.. waited")


def run_code_of(page, **names):
    for block in re.findall(r"```python\n(.*?)```", (PROJECT / page).read_text(), re.DOTALL):
        exec(block, names)
    return names


def test_the_readme_saves_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for total in (2, 4):
        run = Training(total)
        names = run_code_of(
            "README.md", model=run.model, optimizer=run.optimizer, train_one_step=run.step, total=total
        )
    assert names["restored"].step == 2
    assert committed("runs/7") == [2, 4]


def test_the_quickstart_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_code_of("docs/guides/first-run.md")["weights"].keys() == {"weight", "bias"}
    assert committed("runs/first") == [100, 150, 200]
    assert mc.load("runs/first")["tokens"] == 1600


def test_the_move_from_torch_save_carries_a_job_over(tmp_path):
    before, after, carry = re.findall(
        r"```python\n(.*?)```", (PROJECT / "docs/guides/from-torch-save.md").read_text(), re.S
    )[:3]
    shared = {"os": os, "torch": torch, "mc": mc, "path": tmp_path / "last.pt", "root": tmp_path / "run"}

    def names(run, **more):
        return {**shared, "model": run.model, "optimizer": run.optimizer, "train_one_step": run.step, **more}

    old, new = Training(1), Training(2)
    exec(before, names(old, first=499, total=500, rank=0))
    with mc.Checkpointer(shared["root"]) as ckpt:
        exec(carry, names(new, ckpt=ckpt, state=new.state))
    assert new.digest() == old.digest()
    exec(after, names(new, total=2))
    assert committed(shared["root"]) == [2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", h.lower()).replace(" ", "-") for h in headings], anchor
