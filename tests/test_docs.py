"""The code in the README and the guides runs, and links between pages lead somewhere."""

import os
import re
from pathlib import Path

import pytest
import torch

import mithril_ckpt as mc
from tests.support.commands import mithril
from tests.support.runs import Training, committed

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/**/*.md"))]


def code_of(page):
    return re.findall(r"```python\n(.*?)```", (PROJECT / page).read_text(), re.DOTALL)


def examples(guide):
    return code_of(f"docs/guides/{guide}.md")


def run_code(*blocks, **names):
    for block in blocks:
        exec(block, names)
    return names


def run_code_of(page, **names):
    return run_code(*code_of(page), **names)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def _run_in_fork(blocks, folder, environment, result):
    os.chdir(folder)
    os.environ.update(environment)
    return {"result": eval(result, run_code(*blocks))}


@pytest.fixture
def run_apart(zygote, tmp_path):
    """Runs code that changes its process, such as its signal handlers, and evaluates `result` after it."""
    launch = zygote.launcher(__name__, "_run_in_fork")
    return lambda *blocks, result="None", **env: launch(1, blocks, tmp_path, env, result)[0]["result"]


def test_the_readme_saves_and_resumes():
    for total in (2, 4):
        run = Training(total)
        names = run_code_of(
            "README.md", model=run.model, optimizer=run.optimizer, train_one_step=run.step, total=total
        )
    assert names["restored"].step == 2
    assert committed("runs/7") == [2, 4]


def test_the_first_guide_runs():
    assert run_code_of("docs/guides/first-run.md")["weights"].keys() == {"weight", "bias"}
    assert committed("runs/first") == [100, 150, 200]
    assert mc.load("runs/first")["tokens"] == 1600
    arrays = run_code_of("docs/guides/export.md")  # It reads the same run.
    assert arrays["rows"].shape == (8, 64) and arrays["moment"].shape == (64, 64)


def test_the_move_from_torch_save_carries_a_job_over(tmp_path):
    before, after, carry = examples("from-torch-save")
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


def test_the_guide_to_many_gpus_runs_on_one_rank(run_apart):
    torchrun = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    run_apart(examples("many-gpus")[0], **torchrun, GLOO_SOCKET_IFNAME="lo")
    assert committed("runs/ddp") == [50, 100]


def test_the_guide_to_less_memory_stores_its_base_once():
    run_code_of("docs/guides/less-memory.md")
    assert committed("runs/tuned") == [18, 19, 20]
    assert sum(path.stat().st_size for path in Path("runs/tuned").rglob("*")) < 18 << 20


def test_the_script_for_schedulers_runs(run_apart):
    run_apart(examples("schedulers")[0])
    assert committed("runs/preempted") == [500, 1000]


def test_the_s3_guide_stores_its_last_step(s3, run_apart):
    run_apart(examples("s3")[0].replace("s3://bucket", s3.url), **s3.env)
    assert committed(f"{s3.url}/run-7", s3.options)[-1] == 20


@pytest.mark.filterwarnings("ignore:.*NaN or infinity")
def test_the_guide_to_going_back_skips_the_spike_and_the_nan():
    names = run_code_of("docs/guides/go-back.md")
    assert mc.load("runs/spike")["next_batch"] == 61 + 20 and committed("runs/spike") == [50, 60]
    assert names["restored"].step == 3 and names["model"].weight.isfinite().all()


@pytest.mark.filterwarnings("ignore:.*NaN or infinity")
def test_the_page_on_healthy_steps_runs():
    run_code_of("docs/reference/health.md")
    assert committed("run") == [1, 2]


def test_the_guide_to_best_steps_shows_what_ls_does():
    assert run_code_of("docs/guides/best-steps.md")["weights"][0] == 60
    shown = (PROJECT / "docs/guides/best-steps.md").read_text().split("$ mithril ls runs/best\n")[1]
    assert mithril("ls", "runs/best").split() == shown.partition("```")[0].split()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_dcp_guide_saves_and_resumes():
    for _ in range(2):
        assert run_code(examples("dcp")[0])["state"]["weights"][0] == 20
    assert committed("runs/dcp") == [10, 20]


def test_the_lightning_guide_runs(run_apart):
    first, *later = examples("lightning")
    run_apart(first, *later, "assert checkpoint.restored.step == 20")
    assert mc.load("runs/lightning")["optim"][0]["param_groups"][0]["lr"] == 1e-4
    assert committed("runs/validated")[-2:] == [25, 30]


def test_the_transformers_guide_runs_and_changes_the_rate(zygote, run_apart):
    zygote.load("mithril_ckpt.integrations.transformers", "transformers.models.gpt2.modeling_gpt2")
    run_apart(*examples("transformers"))
    assert mc.load("runs/trainer", 30)["optim"]["param_groups"][0]["initial_lr"] == 1e-5
    assert committed("runs/evaluated")[-3:] == [10, 15, 20]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", h.lower()).replace(" ", "-") for h in headings], anchor


def test_the_files_that_the_architecture_names_exist():
    names = re.findall(
        r"`([\w/]+(?:\.py|\.txt|/))`", (PROJECT / "docs/internals/architecture.md").read_text()
    )
    assert len(names) > 40
    assert [
        n for n in names if not any((top / n).exists() for top in (PROJECT, PROJECT / "mithril_ckpt"))
    ] == []
