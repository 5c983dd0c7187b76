"""Host tensors into an image and back."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from mithril_ckpt import _native
from mithril_ckpt.errors import InvalidArgument, UnsupportedState
from mithril_ckpt.snapshot.copier import Copier, describe_copy_paths
from tests.support.images import BLOCK_BYTES, Image, awkward_tensors, bytes_of, noise


@pytest.fixture(params=_native.kernels())
def kernel(request):
    before = _native.kernel()
    _native.kernel(request.param)
    yield
    _native.kernel(before)


@pytest.mark.parametrize(("threads", "background"), [(1, False), (3, False), (1, True), (4, True)])
def test_every_kind_of_tensor_is_stored_row_major(kernel, threads, background):
    too_many_dimensions = noise(*[2] * 10).permute(*range(9, -1, -1))
    image = Image([*awkward_tensors(), too_many_dimensions])
    image.start(Copier(threads), background=background).wait()
    assert image.is_right()


def test_an_empty_batch_is_zeros():
    image = Image([])
    image.start(Copier()).wait()
    assert image.is_right()


@pytest.mark.parametrize("background", [False, True])
def test_sources_may_change_after_a_foreground_start_or_a_guard(background):
    source = noise(8 << 20)
    image = Image([source])
    copy = image.start(Copier(2), background=background)
    if background:
        copy.guard()
    source[-BLOCK_BYTES:] = 0
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda call: call(), [copy.wait, copy.guard] * 4))
    assert image.is_right()


def test_a_swapped_out_storage_lives_until_the_copy_ends_and_no_longer():
    source = noise(8 << 20)
    image, storage = Image([source]), StorageWeakRef(source.untyped_storage())
    copy = image.start(Copier(2))
    source.data = torch.zeros_like(source)
    assert not storage.expired()
    copy.wait()
    assert image.is_right() and storage.expired()


def test_a_background_copy_gets_done_with_nobody_waiting():
    image = Image([noise(8 << 20)])
    copy = image.start(Copier(1))
    while not copy.done():
        os.sched_yield()
    assert image.is_right()


def test_a_dropped_copy_is_finished_first():
    image = Image([noise(8 << 20)])
    image.start(Copier(2))
    assert image.is_right()


def test_checksums_describe_the_image_even_if_a_source_changes_under_the_copy(kernel):
    source = noise(8 << 20)
    image = Image([source])
    lines = source.numpy()[::64]
    changes = itertools.cycle([lines ^ 1, lines ^ 2])
    lines[:] = next(changes)
    copy = image.start(Copier(2))
    while not copy.done():
        lines[:] = next(changes)
    bad = _native.verify(image.memory, BLOCK_BYTES, image.crcs)
    assert not image.is_right()
    assert not [block for block in bad if image.batch.start <= block * BLOCK_BYTES < image.batch.stop]


def test_tensors_without_memory_or_of_another_size_are_refused():
    image = Image([noise(100)])
    freed = noise(200).split(100)
    freed[0].untyped_storage().resize_(0)
    for tensor in (*freed, torch.empty(100, dtype=torch.uint8, device="meta")):
        image.batch.tensors = [tensor]
        with pytest.raises(UnsupportedState, match="no memory"):
            image.start(Copier())
        with pytest.raises(UnsupportedState, match="no memory"):
            Copier().sink([tensor])
    image.batch.tensors = [noise(99)]
    with pytest.raises(InvalidArgument, match="changed size"):
        image.start(Copier())


def test_scatter_puts_every_tensor_back(kernel):
    image = Image(awkward_tensors())
    targets = [torch.empty(tensor.shape, dtype=tensor.dtype) for tensor in image.batch.tensors]
    sink = Copier().sink(targets)
    assert image.scatter(sink) == []
    sink.finish()
    assert list(map(bytes_of, targets)) == list(map(bytes_of, image.batch.tensors))


def test_scatter_checks_exactly_the_blocks_that_its_runs_touch():
    image = Image([noise(40 * BLOCK_BYTES)])
    for block in (3, 5, 9, 20):
        image.expected[(block + 1) * BLOCK_BYTES - 1] ^= 1
    target = torch.zeros(30_000, dtype=torch.uint8)
    start = 2 * BLOCK_BYTES
    runs = [(0, 1, start + 5, 9000), (0, 10_001, start + 77, 3), (0, 20_000, 9 * BLOCK_BYTES, 1)]
    window = memoryview(image.expected)[start : 30 * BLOCK_BYTES]
    sink = Copier().sink([target])
    assert sink.scatter(window, start, np.array(runs), BLOCK_BYTES, image.expected_crcs) == [3, 9]
    wanted = bytearray(30_000)
    for _, offset, position, nbytes in runs:
        wanted[offset : offset + nbytes] = image.expected[position : position + nbytes]
    assert bytes_of(target) == wanted


def test_a_strided_target_is_refused():
    with pytest.raises(InvalidArgument, match="contiguous"):
        Copier().sink([torch.zeros(3, 3).t()])


def test_threads_follow_the_affinity_the_ranks_and_the_setting(monkeypatch):
    monkeypatch.delenv("MITHRIL_COPY_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96))
    for ranks, threads in [("", 16), ("8", 12), ("200", 1), ("0", 16)]:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
        assert Copier().threads == threads
    monkeypatch.setenv("MITHRIL_COPY_THREADS", "40")
    assert (Copier().threads, Copier(3).threads) == (40, 3)
    for wrong in ("0", "-1", "many", "1e9", "999"):
        monkeypatch.setenv("MITHRIL_COPY_THREADS", wrong)
        with pytest.raises(InvalidArgument, match="MITHRIL_COPY_THREADS"):
            Copier()


def test_the_report_names_the_kernel_in_use(kernel):
    assert describe_copy_paths()["host copy"].startswith(_native.kernel())
