"""mithril_ckpt._native as Python sees it."""

import random
import struct
import subprocess
import sys
import textwrap

import google_crc32c
import numpy as np
import pytest

from mithril_ckpt import _native

DATA = random.Random(0).randbytes(1 << 17)


def test_crc32c_matches_an_independent_library(kernel):
    assert _native.crc32c(b"123456789") == 0xE3069283
    for nbytes in [*range(600), 4095, 4097, 65_537, 100_003]:
        for offset in (0, 1, 7, 33):
            part, before = memoryview(DATA)[offset : offset + nbytes], nbytes * 40_503 % 2**32
            assert _native.crc32c(part, value=before) == google_crc32c.extend(before, bytes(part))


def test_verify_names_the_bad_blocks(kernel):
    crcs = struct.pack("<32I", *(google_crc32c.value(DATA[i : i + 4096]) for i in range(0, len(DATA), 4096)))
    unaligned = memoryview(b"x" + crcs)[1:]
    damaged = bytearray(DATA)
    damaged[0] ^= 1
    damaged[-1] ^= 128
    assert _native.verify(DATA, 4096, unaligned) == []
    assert _native.verify(damaged, 4096, crcs) == [0, 31]
    assert _native.verify(b"", 4096, b"") == []


@pytest.mark.parametrize(
    ("nbytes", "block_bytes", "crc_bytes"),
    [(8, 0, 4), (8, -4, 8), (9, 4, 8), (8, 4, 4), (8, 4, 9), (8, 4, 12)],
)
def test_verify_refuses_sizes_that_disagree(nbytes, block_bytes, crc_bytes):
    with pytest.raises(ValueError, match="do not match"):
        _native.verify(bytes(nbytes), block_bytes, bytes(crc_bytes))


def test_an_unknown_kernel_is_refused():
    with pytest.raises(ValueError, match="no kernel 'mmx'"):
        _native.kernel("mmx")
    assert _native.kernel() == _native.kernels()[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stop": 12288}, "outside the image"),
        ({"start": -4096}, "outside the image"),
        ({"start": 64}, "whole number"),
        ({"block_bytes": 0}, "positive"),
        ({"crcs": np.zeros(1, np.uint32)}, "too few"),
        ({"runs": np.array([[1, 8190, 3]])}, "outside the range"),
        ({"runs": np.array([[1, 64, 2**63 - 1]])}, "outside the range"),
        ({"runs": np.array([[1, 0, 65], [1, 64, 1]])}, "overlaps"),
        ({"runs": np.array([1, 2])}, "table"),
        ({"layouts": np.array([[1, *[1] * 18]])}, "names no run"),
        ({"layouts": np.array([[0, *[1] * 18]])}, "does not match"),
        ({"after": object()}, "must be a gather"),
        ({"limits": np.array([[4, 1]])}, "needs limits, flags"),
        ({"limits": np.array([[4, 1]]), "flags": bytearray(1), "crcs": None}, "needs limits, flags"),
        ({"limits": np.array([[4, 1]]), "flags": bytearray(2)}, "per run"),
        ({"limits": np.array([[3, 1]]), "flags": bytearray(1)}, "malformed"),
        ({"limits": np.array([[2, 1 << 15]]), "flags": bytearray(1)}, "malformed"),
        (
            {"limits": np.array([[4, 1]]), "flags": bytearray(1), "runs": np.array([[1, 0, 6]])},
            "whole floats",
        ),
        (
            {"limits": np.array([[4, 1]]), "flags": bytearray(1), "runs": np.array([[1, 2, 8]])},
            "whole floats",
        ),
    ],
)
def test_gather_refuses_a_bad_plan_before_writing(change, message):
    image = bytearray(b"x" * 8192)
    plan = {"start": 0, "stop": 8192, "block_bytes": 4096, "crcs": np.zeros(2, np.uint32), "workers": 1}
    plan |= {"runs": np.array([[_native.address(DATA), 0, 64]]), "layouts": b""}
    with pytest.raises(ValueError, match=message):
        _native.gather(image, **plan | change)
    assert image == b"x" * 8192
    image.clear()  # Fails if the buffer is still held.


@pytest.mark.parametrize(("nbytes", "item_bytes", "least"), [(6, 4, 1), (8, 3, 1), (8, 4, 0), (8, 1, 256)])
def test_reaches_refuses_a_limit_that_does_not_fit(nbytes, item_bytes, least):
    with pytest.raises(ValueError, match="malformed"):
        _native.reaches(bytes(nbytes), item_bytes, least)


def test_a_child_forked_in_mid_copy_can_copy_and_exit():
    script = """
        import array, os, sys
        from mithril_ckpt import _native

        size = 16 << 20
        source = os.urandom(size)
        runs = array.array("q", [_native.address(source), 0, size])

        def start():
            image, crcs = bytearray(size), bytearray(size // 1024)
            return image, crcs, _native.gather(image, 0, size, 4096, crcs, runs, b"", 3, source)

        def finish(image, crcs, gather):
            gather.wait()
            assert image == source and _native.verify(image, 4096, crcs) == []

        for _ in range(5):
            running = start()
            if not (pid := os.fork()):
                try:
                    running[2].wait()
                except RuntimeError:
                    finish(*start())
                    sys.exit(len(os.listdir("/proc/self/task")))
                sys.exit(99)
            finish(*running)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 4, "the child starts its own 3 threads"
        unfinished_at_exit = start()
        assert "numpy" not in sys.modules and "torch" not in sys.modules
    """
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, timeout=60)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.parametrize("nbytes", [1, 100_000])
def test_buffers_are_equal_only_in_every_byte(nbytes):
    one = bytes(nbytes)
    assert _native.are_equal(one, bytearray(nbytes)) and _native.are_equal(b"", b"")
    assert not _native.are_equal(one, one[1:] + b"\1") and not _native.are_equal(one, one[1:])
