"""Advice from `mithril`: the command is typed again as the message says."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import mithril_ckpt as mc
from mithril_ckpt.bench import runner
from tests.support.commands import attempt, make_run, mithril, mithril_json, state_at
from tests.support.runs import flip_bit


@pytest.fixture(scope="module")
def _runs(tmp_path_factory):
    """Steps 1 to 3, then a rollback to 2 that saved 4."""
    folder = tmp_path_factory.mktemp("commands")
    make_run(folder / "run")
    with mc.Checkpointer(folder / "run", keep=None) as ckpt:
        ckpt.restore(state_at(0), 2)
        ckpt.save(4, state_at(4))
    torch.save({"w": torch.ones(2)}, folder / "weights.pt")
    return folder


@pytest.fixture(autouse=True)
def _beside_a_run(_runs, in_tmp_path, monkeypatch):
    shutil.copytree(_runs, ".", dirs_exist_ok=True)
    monkeypatch.setenv("COLUMNS", "300")


def said(line):
    """What a command prints that fails."""
    outcome = attempt(*shlex.split(line))
    assert outcome.status
    return outcome.err


def steps():
    return [step["step"] for step in mithril_json("ls", "run")]


@pytest.mark.parametrize(
    ("wrong", "advice", "right", "check"),
    [
        ("ls typo", "root that the Checkpointer was given", "ls run", "superseded"),
        ("ls run/snapshots", "root that the Checkpointer was given", "ls run", "superseded"),
        ("ls run/zarr.json", "root that the Checkpointer was given", "ls run", "superseded"),
        ("inspect run --step 3", "--epoch", "inspect run --step 3 --epoch 1", "step 3"),
        ("gc run --keep-every 2", "Give both", "gc run --keep-every 2 --keep 1", "Would delete step 1"),
        ("gc run --keep-every 2", "or neither", "gc run", "Nothing to delete"),
        (
            "report run --svg no/t.svg",
            "Name another file",
            "report run --svg t.svg",
            lambda: "<svg" in Path("t.svg").read_text(),
        ),
        (
            "import weights.pt run",
            "Import into a new root",
            "import weights.pt new",
            lambda: mc.load("new")["model"]["w"].all(),
        ),
        (
            "export run a.pt --key model --key step",
            "Export each apart",
            "export run a.pt --key model",
            lambda: torch.load("a.pt")["w"].eq(4).all(),
        ),
        (
            "export run a.pt --key model --key step",
            "leave it out for all",
            "export run a.pt",
            lambda: torch.load("a.pt")["step"] == 4,
        ),
        *[
            (
                "export run out --max-shard-size big",
                size,
                f"export run out --max-shard-size {size}",
                "Exported",
            )
            for size in ("500MB", "1.5GB", "2GiB")
        ],
        (
            "plan --days 1 --mtbi-s 900 --interruptions 9",
            "Give only one",
            "plan --days 1 --mtbi-s 900",
            "Goodput",
        ),
        ("plan --days 1 --wide-share 5", "from 0 to 1", "plan --days 1 --wide-share 1", "Goodput"),
        (
            "plan --days 1 --gpus 8 --replica-gpus 9",
            "at most the job's 8",
            "plan --days 1 --gpus 8 --replica-gpus 8",
            "Goodput",
        ),
    ],
)
def test_a_command_is_typed_again(wrong, advice, right, check):
    assert advice in said(wrong)
    printed = mithril(*shlex.split(right))
    assert check in printed if isinstance(check, str) else check()


def test_a_dry_run_is_repeated_with_delete():
    assert "Add --delete" in mithril("gc", "run", "--keep", 1) and steps() == [1, 2, 3, 4]
    mithril("gc", "run", "--keep", 1, "--delete")
    assert steps() == [4]


def test_verify_names_the_step_that_keeps_gc_from_deleting():
    for key in ("commits/e2-g0-s4", "snapshots/e2-g0-s4/rank-0"):
        flip_bit(f"run/{key}/zarr.json", -9)
    assert "see `mithril verify`" in said("gc run --keep 1 --delete")
    assert re.search(r"s4.*damaged", attempt("verify", "run").out)


def test_steps_that_the_root_lacks_are_listed_with_local_dir_or_all():
    make_run("new", [1], local_dir="disk")
    shutil.rmtree("new/commits")
    Path("new/snapshots/e1-g0-s1/rank-0/zarr.json").unlink()
    assert "try --local-dir or --all" in mithril("ls", "new")
    assert [step["tiers"] for step in mithril_json("ls", "new", "--local-dir", "disk")] == [["local"]]
    assert [step["status"] for step in mithril_json("ls", "new", "--all")] == ["partial"]


def test_a_report_needs_the_event_log(monkeypatch):
    monkeypatch.setenv("MITHRIL_LOG_INTERVAL", "0")
    make_run("new", [1])
    assert "unless MITHRIL_LOG_INTERVAL is 0" in said("report new")
    monkeypatch.delenv("MITHRIL_LOG_INTERVAL")
    with mc.Checkpointer("new") as ckpt:
        ckpt.restore(state_at(0))
        ckpt.save(2, state_at(2))
    assert "Add --svg FILE" in mithril("report", "new")
    mithril("report", "new", "--svg", "t.svg")
    assert "<svg" in Path("t.svg").read_text()


def test_a_benchmark_is_put_right_one_option_after_another(small_disk, s3, monkeypatch):
    def launch_double(order, variables):
        """Real workers take many seconds, and tests/bench runs them."""
        orders.append(order)
        yield from ()

    def line():
        return "bench " + " ".join(f"{name} {value}" for name, value in options.items())

    orders, options = [], {"": s3.url, "--size": "999GB", "--rows": "tape", "--json": "no/a.json"}
    monkeypatch.setattr(runner, "launch", launch_double)
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    for advice, change in [
        ("Choose from .*remote", {"--rows": "remote"}),
        ("a folder that exists and is writable", {"--json": "a.json"}),
        ("Give a URL as --remote", {"": "absent", "--remote": s3.url}),
        ("Give a folder that exists", {"": small_disk}),
    ]:
        assert re.search(advice, said(line()))
        options |= change
    options["--size"] = re.search(r"Give --size (\w+) or less", said(line()))[1]
    mithril(*shlex.split(line()))
    (order,) = orders
    assert order.remote.startswith(s3.url) and 10 * order.settings.size_bytes < 3 << 20
