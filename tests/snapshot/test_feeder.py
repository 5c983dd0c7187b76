"""An overlapped copy on the driver double: what it asks of the host, and what it lets pass."""

import mmap
import time
from types import SimpleNamespace

import numpy as np
import pytest

from mithril_ckpt.errors import CheckpointWarning, InvalidArgument, SnapshotDropped
from mithril_ckpt.snapshot import devices
from mithril_ckpt.snapshot.copier import Copier, describe_copy_paths
from mithril_ckpt.snapshot.copy_plan import NO_LAYOUTS, CopyPlan
from tests.support.cuda_double import GPU, ready
from tests.support.images import Image, noise

pytestmark = pytest.mark.filterwarnings("error::mithril_ckpt.errors.CheckpointWarning")
MAP_NORESERVE = 0x4000
GB = 10**9


def start_unseen(gpu, backend, nbytes, tensors):
    """Starts to copy memory that does not exist. Gives the transfer and the driver calls that this took."""
    memory = memoryview(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | MAP_NORESERVE))
    positions = np.arange(tensors) * (nbytes // tensors)
    runs = np.stack((positions + (1 << 60), positions, np.full(tensors, nbytes // tensors)), axis=1)
    gpu.set("calls by the holder", 0)
    transfer = backend.download(CopyPlan([], runs, NO_LAYOUTS), memory, gpu.streams[GPU], float("inf"))
    return SimpleNamespace(transfer=transfer, calls=gpu.count("calls by the holder"))


@pytest.mark.parametrize("gpu", [{"real_sizes": True, "version": v} for v in (12000, 13000)], indirect=True)
def test_80_gb_take_the_host_no_longer_to_start_than_1_and_never_fill_the_stream(gpu):
    backend, calls = devices.Devices(gpu).backend(GPU), []
    gpu.set("no bytes", 1)
    for nbytes in (GB, 80 * GB):
        gpu.set("bytes copied", 0)
        with gpu.held():
            started = start_unseen(gpu, backend, nbytes, tensors=25)
            started.transfer.guard(0)
            assert gpu.count("full streams") == gpu.count("waits by the holder") == 0
        started.transfer.wait()
        assert gpu.count("bytes copied") == nbytes
        calls.append(started.calls)
    assert calls[0] == calls[1] < 20


@pytest.mark.parametrize("gpu", [{"real_sizes": True}], indirect=True)
def test_more_tensors_than_a_stream_holds_can_block_only_the_guard(gpu):
    backend = devices.Devices(gpu).backend(GPU)
    gpu.set("no bytes", 1)
    gpu.set("bytes copied", 0)
    with gpu.held():
        transfer = start_unseen(gpu, backend, 80 * GB, tensors=5000).transfer
        assert gpu.count("full streams") == 0
        transfer.guard(0)
        assert gpu.count("full streams")
    transfer.wait()
    assert gpu.count("bytes copied") == 80 * GB


def test_thousands_of_strided_tensors_do_not_fill_the_stream(gpu):
    image = Image([gpu.to_device(noise(3, 5 + i % 7).t()) for i in range(2500)])
    copier = ready(gpu, image)
    gpu.set("full streams", 0)
    with gpu.held():
        copy = image.start(copier)
    await_end(copy)
    assert image.is_right() and gpu.count("full streams") == 0


def await_end(copy):
    """Without hurrying it, as `wait` would."""
    copy._checksums.wait()
    copy.wait()


def test_the_trainers_own_copy_finds_at_most_one_part_ahead_of_it_and_no_kernel_is_needed(gpu):
    image = Image([gpu.to_device(noise(4 << 20))])
    copier = ready(gpu, image)
    launches = gpu.count("cuLaunchKernel")
    with gpu.held():
        copy = image.start(copier)
        for part in range(1, 9):
            gpu.await_count("waits by others", part)
            assert gpu.count("bytes enqueued") - gpu.count("bytes copied") == devices.STAGING_BYTES
            gpu.set("passes", 1)
    await_end(copy)
    assert image.is_right() and gpu.count("cuLaunchKernel") == launches


@pytest.mark.parametrize("parts_first", [0, 1, 2, 3, 4])
def test_with_one_connection_a_forward_pass_waits_for_no_copy(gpu, parts_first):
    tensors = [noise(100), noise(300_000), noise(900, 700).t(), noise(700_000), noise(1000, 900).t()]
    image = Image(list(map(gpu.to_device, tensors)))
    copier = ready(gpu, image)
    gpu.set("one connection", 1)
    ran = []
    with gpu.held():
        gpu.set("passes", parts_first)
        copy = image.start(copier)
        gpu.await_count("waits by others", parts_first + 1)
        copied_bytes = gpu.count("bytes copied")
        gpu.streams[GPU].enqueue(lambda: ran.append(gpu.count("bytes copied")))
        gpu.streams[GPU].advance()
    copy.wait()
    assert ran == [copied_bytes] and image.is_right()


@pytest.mark.parametrize("hurry", ["guard", "wait", "another copy"])
def test_a_cap_slows_the_copy_until_it_is_needed(gpu, monkeypatch, hurry):
    image, other = (Image([gpu.to_device(noise(2000, n).t())]) for n in (1000, 900))
    monkeypatch.setenv("MITHRIL_COPY_BYTES_PER_S", " 1e0 ")
    copier = ready(gpu, image)
    before_bytes = gpu.count("bytes copied")
    copy = image.start(copier)
    gpu.await_count("bytes copied", before_bytes + 1)
    time.sleep(0.05)  # Without the cap, the feeder would go on in this time.
    assert gpu.count("bytes enqueued") - before_bytes == devices.STAGING_BYTES
    if hurry == "another copy":  # They share the staging buffer.
        other.start(copier).wait()
        assert other.is_right()
    else:
        getattr(copy, hurry)()
    await_end(copy)
    assert image.is_right()


def test_a_capped_copy_ends_by_itself(gpu, monkeypatch):
    image = Image([gpu.to_device(noise(4 << 20))])
    monkeypatch.setenv("MITHRIL_COPY_BYTES_PER_S", "100_000_000")
    await_end(image.start(ready(gpu, image)))
    assert image.is_right()


@pytest.mark.parametrize("setting", ["20 GB/s", "0", "-1", "nan"])
def test_a_bad_cap_is_named(gpu, monkeypatch, setting):
    monkeypatch.setenv("MITHRIL_COPY_BYTES_PER_S", setting)
    for use in (Copier, describe_copy_paths):
        with pytest.raises(InvalidArgument, match=f"MITHRIL_COPY_BYTES_PER_S is '{setting}'"):
            use(runtime=gpu)


@pytest.mark.parametrize(
    ("call", "nth"), [("cuEventRecord", 4), ("cuCtxPushCurrent_v2", 2)], ids=["third part", "thread's start"]
)
def test_a_feeder_that_fails_drops_the_snapshot_and_leaves_nothing_running(gpu, call, nth):
    image = Image([gpu.to_device(noise(4 << 20))])
    copier = ready(gpu, image)
    gpu.fail(call, nth)
    copy = image.start(copier)
    gpu.await_count("faults", 1)
    copy.guard()
    with (
        pytest.warns(CheckpointWarning, match="Using torch"),
        pytest.raises(SnapshotDropped, match=call[:13]),
    ):
        copy.wait()
    assert gpu.count("bytes enqueued") == gpu.count("bytes copied")
    image.start(copier).wait()
    assert image.is_right()
