"""`mithril doctor`."""

import json
import subprocess
import sys

import pytest

from mithril_ckpt import _native
from mithril_ckpt.admin.doctor import judge_copy_paths
from mithril_ckpt.tiers import shared_memory
from tests.support.commands import attempt, mithril
from tests.support.compilers import compile_c
from tests.support.proxy import FaultyProxy


def doctor(*arguments):
    """The exit status, and the problems by check."""
    result = attempt("doctor", *arguments, "--json")
    found = json.loads(result.out)
    assert found["healthy"] == (result.status == 0)
    return result.status, {f["check"]: f["detail"] for f in found["findings"] if f["verdict"] == "problem"}


def test_a_healthy_machine_and_a_new_root_which_is_left_unmade(tmp_path):
    text = mithril("doctor", tmp_path / "new" / "[bold]run", "--local-dir", tmp_path)
    assert list(tmp_path.iterdir()) == []
    for words in (
        _native.kernel(),
        "free for slots",
        "[bold]run",
        "exclusive create",
        "local_dir: direct I/O",
    ):
        assert words in text


def test_a_root_that_cannot_be_written(tmp_path):
    (tmp_path / "file").write_text("mine")
    status, problems = doctor(tmp_path / "file")
    assert (status, list(problems), (tmp_path / "file").read_text()) == (1, ["root"], "mine")


def test_a_bucket_that_ignores_exclusive_create(s3):
    with FaultyProxy(s3.endpoint) as proxy:
        options = [f"--storage-option={k}={json.dumps(v)}" for k, v in s3.through(proxy).options.items()]
        assert doctor(f"{s3.url}/run", *options) == (0, {})
        fault = proxy.inject("ignore_condition", None, method="PUT")
        status, problems = doctor(f"{s3.url}/run", *options)
    assert fault.fired and (status, list(problems), s3.keys()) == (1, ["root: exclusive create"], [])


def test_a_memory_limit_that_leaves_no_room(monkeypatch):
    monkeypatch.setattr(shared_memory, "allowances", lambda: [(1 << 20, "a made-up limit")])
    status, problems = doctor()
    assert status == 1 and "a made-up limit" in problems["memory"]


@pytest.mark.parametrize("variable", ["MITHRIL_LINGER", "MITHRIL_METRICS", "MITHRIL_LOG_INTERVAL"])
def test_a_setting_that_would_stop_a_job(monkeypatch, variable):
    monkeypatch.setenv(variable, "soon")
    status, problems = doctor()
    assert status == 1 and variable in problems["settings"]


def test_a_slow_copy_path_is_a_warning_and_a_broken_device_a_problem():
    lines = {
        "cuda:0": "native CUDA, batched copies",
        "cuda:1": "torch copies (why)",
        "cuda:2": "unusable: ECC",
    }
    assert [finding.verdict for finding in judge_copy_paths(lines)] == ["ok", "warning", "problem"]


# Runs a command under a seccomp filter that refuses mbind, as Docker's default one does.
WITHOUT_MBIND = r"""
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mbind, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {4, rules};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) ||
           execv(argv[1], argv + 1);
}
"""
NUMA_FINDING = """
import pathlib, sys
from mithril_ckpt.admin import doctor
doctor._NUMA_NODES = pathlib.Path(sys.argv[1])
print(*(f"{f.verdict}: {f.detail}" for f in doctor._memory() if f.check == "NUMA"))
"""


@pytest.mark.parametrize(("nodes", "verdict"), [(1, "ok"), (2, "warning")])
def test_a_refused_mbind_is_reported(tmp_path, nodes, verdict):
    (tmp_path / "confine.c").write_text(WITHOUT_MBIND)
    confine = compile_c(tmp_path / "confine", tmp_path / "confine.c")
    for node in range(nodes):
        (tmp_path / f"node{node}").mkdir()
    line = subprocess.check_output([confine, sys.executable, "-c", NUMA_FINDING, tmp_path], text=True)
    assert line.startswith(f"{verdict}: mbind failed (Operation not permitted)")
    assert ("SYS_NICE" in line) == (nodes > 1)
