"""The arithmetic of parity, against long multiplication and against ISA-L."""

import ctypes
import os
import random
import sys
import threading

import numpy as np
import pytest

from mithril_ckpt import _native

NOISE = np.frombuffer(random.Random(0).randbytes(1 << 18), np.uint8)


def multiply(a, b):
    product = 0
    for bit in range(8):
        product ^= (a << bit) * (b >> bit & 1)
    for bit in reversed(range(8, 15)):
        product ^= (0x11D << bit - 8) * (product >> bit & 1)
    return product


PRODUCTS = multiply(np.arange(256)[:, None], np.arange(256)).astype(np.uint8)


@pytest.fixture(scope="module")
def isal():
    try:
        return ctypes.CDLL("libisal.so.2")
    except OSError:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("libisal2 is not installed")


def test_every_factor_times_every_byte(kernel):
    source = np.resize(np.arange(256, dtype=np.uint8), 1001)
    for factor in range(256):
        target = NOISE[:1001].copy()
        _native.add_scaled(target, source, factor)
        assert np.array_equal(target, NOISE[:1001] ^ PRODUCTS[factor][source]), factor


@pytest.mark.parametrize("factor", [0, 1, 0x8E])
def test_any_length_and_alignment_leaves_the_neighbours_alone(kernel, factor):
    choose = random.Random(factor).randrange
    for nbytes in [*range(300), 4095, 4097, 65_537, 200_003]:
        for start in (choose(64) for _ in range(4)):
            source = NOISE[64 + choose(64) :][:nbytes]
            memory, expected = NOISE[: nbytes + 128].copy(), NOISE[: nbytes + 128].copy()
            expected[start : start + nbytes] ^= PRODUCTS[factor][source]
            _native.add_scaled(memory[start : start + nbytes], source, factor)
            assert np.array_equal(memory, expected), (nbytes, start)


@pytest.mark.parametrize("nbytes", [31, 1001])
def test_parity_equals_that_of_isal(kernel, isal, nbytes):
    def pointers(rows):
        return (ctypes.c_void_p * len(rows))(*(row.ctypes.data for row in rows))

    factors = np.arange(256, dtype=np.uint8).reshape(16, 16)
    sources = NOISE[: 16 * nbytes].reshape(16, nbytes)
    ours, theirs = np.zeros_like(sources), np.zeros_like(sources)
    tables = ctypes.create_string_buffer(32 * factors.size)
    isal.ec_init_tables(16, 16, factors.tobytes(), tables)
    isal.ec_encode_data(nbytes, 16, 16, tables, pointers(sources), pointers(theirs))
    for (row, column), factor in np.ndenumerate(factors):
        _native.add_scaled(ours[row], sources[column], factor)
    assert theirs.any()
    assert np.array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("target", "source", "factor", "message"),
    [
        (slice(0, 8), slice(8, 17), 1, "has 8 bytes and the source has 9"),
        (slice(0, 8), slice(8, 8), 0, "has 8 bytes and the source has 0"),
        (slice(0, 8), slice(8, 16), -1, "from 0 to 255"),
        (slice(0, 8), slice(8, 16), 256, "from 0 to 255"),
        (slice(0, 8), slice(8, 16), 2**64 + 1, "from 0 to 255"),
        (slice(0, 8), slice(0, 8), 0, "overlaps"),
        (slice(0, 8), slice(7, 15), 1, "overlaps"),
        (slice(7, 15), slice(0, 8), 2, "overlaps"),
    ],
)
def test_bad_arguments_are_refused_before_writing(target, source, factor, message):
    memory = bytearray(range(32))
    with pytest.raises(ValueError, match=message):
        _native.add_scaled(memoryview(memory)[target], memoryview(memory)[source], factor)
    assert memory == bytes(range(32))
    memory.clear()  # Fails if a buffer is still held.


@pytest.mark.parametrize(("target", "factor"), [(b"ab", 1), (NOISE[:4].copy()[::2], 1), (bytearray(2), 1.0)])
def test_a_read_only_or_strided_target_and_a_float_are_refused(target, factor):
    with pytest.raises(TypeError):
        _native.add_scaled(target, b"cd", factor)


def test_buffers_that_only_touch_do_not_overlap():
    memory = memoryview(bytearray([1, 2]))
    _native.add_scaled(memory[:1], memory[1:], 1)
    _native.add_scaled(memory[1:], memory[:1], 2)
    _native.add_scaled(memory[:0], memory[:0], 3)
    assert list(memory) == [3, 4]


def test_other_threads_run_during_a_long_call():
    target, source = bytearray(8 << 20), bytes(8 << 20)
    go, ran = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: go.wait() and ran.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The GIL now changes hands only when it is given up.
    try:
        other.start()
        go.set()
        for _ in range(2000):
            _native.add_scaled(target, source, 2)
            if ran.is_set():
                break
        assert ran.is_set()
    finally:
        sys.setswitchinterval(interval)
        other.join()
