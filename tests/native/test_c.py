"""The C code on its own: under sanitizers, and on an emulated Arm CPU."""

import platform
import random
import subprocess

import google_crc32c
import pytest

from mithril_ckpt import _native
from mithril_ckpt.snapshot.runtime import Runtime
from tests.support.compilers import NATIVE, ROOT, compile_c, require_tool

SOURCES = [
    ROOT / "tests/native/check.c",
    *NATIVE.glob("kernel_*.c"),
    *(NATIVE / name for name in ("gather.c", "scatter.c", "pool.c", "cuda/schedule.c")),
]


def run(*command, data=b""):
    result = subprocess.run(command, input=data, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode().splitlines()


def kernels_matching_google(*program):
    data = random.Random(1).randbytes(100_000)
    kernels = []
    for line in run(*program, "crc", data=data):
        kernel, offset, nbytes, crc = line.split()
        assert int(crc) == google_crc32c.value(data[int(offset) :][: int(nbytes)]), line
        kernels.append(kernel)
    return list(dict.fromkeys(kernels))


def test_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    flags = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    program = compile_c(tmp_path / "check", *flags, *SOURCES)
    assert kernels_matching_google(program) == run(program, "plans") == _native.kernels()
    assert run(program, "parity") == run(program, "scan") == _native.kernels()


def test_under_thread_sanitizer(tmp_path):
    program = compile_c(tmp_path / "check", "-O1", "-fsanitize=thread", *SOURCES)
    assert run(program, "plans", "best") == _native.kernels()[:1]


@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_the_feeder_of_gpu_copies_under_sanitizers(tmp_path, monkeypatch, sanitizers):
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")  # The double never frees a stream.
    flags = ["-O1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    driver = [ROOT / "tests/native/driver_double.c", "-shared", "-fPIC", "-DDRIVER_VERSION=13000"]
    double = compile_c(tmp_path / "double.so", *flags, *driver)
    sources = [NATIVE / f"cuda/{name}.c" for name in ("device", "driver", "schedule", "sender", "transfer")]
    program = compile_c(tmp_path / "check", *flags, ROOT / "tests/native/transfer_check.c", *sources, "-ldl")
    assert run(program, double, Runtime().kernel_ptx()) == []


def test_on_arm(tmp_path):
    emulator = require_tool("qemu-aarch64")
    program = compile_c(tmp_path / "check", "-O3", "-static", *SOURCES, compiler="aarch64-linux-gnu-gcc")
    assert kernels_matching_google(emulator, program) == ["armv8", "portable"]
    assert run(emulator, program, "plans") == ["armv8", "portable"]
    assert run(emulator, program, "parity") == run(emulator, program, "scan") == ["armv8", "portable"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates older x86 CPUs")
def test_older_x86_cpus_get_a_kernel_that_they_can_run(tmp_path):
    emulator = require_tool("qemu-x86_64")
    program = compile_c(tmp_path / "check", "-O2", "-static", *SOURCES)
    assert kernels_matching_google(emulator, "-cpu", "Haswell", program) == ["sse42", "portable"]
    assert kernels_matching_google(emulator, "-cpu", "core2duo", program) == ["portable"]
    assert run(emulator, "-cpu", "Westmere", program, "parity") == ["sse42", "portable"]
