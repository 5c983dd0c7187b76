"""The CUDA path against the driver double, where a missing wait always shows as wrong bytes."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import mithril_ckpt as mc
from mithril_ckpt.errors import CheckpointError, CheckpointWarning, InvalidArgument, SnapshotDropped
from mithril_ckpt.snapshot import devices
from mithril_ckpt.snapshot.backends import TorchBackend, UploadPlan
from mithril_ckpt.snapshot.casting import Cast
from mithril_ckpt.snapshot.copier import Copier, describe_copy_paths
from mithril_ckpt.snapshot.copy_plan import locate, make_plan
from mithril_ckpt.snapshot.runtime import Runtime
from tests.support.cuda_double import GPU, OTHER_GPU, OptimizerDouble, both_copy_paths, ready, weights
from tests.support.images import BLOCK_BYTES, Image, awkward_tensors, bytes_of, noise

pytestmark = pytest.mark.filterwarnings("error::mithril_ckpt.errors.CheckpointWarning")
BATCH = "cuMemcpyBatchAsync_v2"
FALLIBLE = [
    "cuInit",
    "cuDeviceGet",
    "cuDeviceGetAttribute",
    "cuDeviceGetPCIBusId",
    "cuDevicePrimaryCtxRetain",
    "cuCtxGetStreamPriorityRange",
    "cuStreamCreateWithPriority",
    "cuModuleLoadData",
    "cuModuleGetFunction",
    "cuMemAlloc_v2",
    "cuMemHostRegister_v2",
    "cuEventCreate",
    "cuEventRecord",
    "cuStreamWaitEvent",
    "cuEventSynchronize",
    "cuLaunchKernel",
    "cuMemcpyBatchAsync_v2",
    "cuMemcpyDtoHAsync_v2",
    "cuMemcpyHtoDAsync_v2",
]


def spread(gpu, tensors):
    """Over two GPUs and the host, in runs of three."""
    places = [GPU, None, OTHER_GPU]
    return [gpu.to_device(t.detach(), p) if (p := places[i // 3 % 3]) else t for i, t in enumerate(tensors)]


@pytest.mark.parametrize(
    ("gpu", "call"),
    [
        ({"version": 13000}, BATCH),
        ({"version": 12080}, "cuMemcpyBatchAsync"),
        ({"version": 12000}, "cuMemcpyDtoHAsync_v2"),
        ({"native": False}, "cuMemHostRegister_v2"),
    ],
    indirect=["gpu"],
)
@pytest.mark.parametrize("mixed", [False, True])
def test_round_trip(gpu, call, mixed):
    def place(tensors):
        return spread(gpu, tensors) if mixed else [gpu.to_device(tensor.detach()) for tensor in tensors]

    image = Image(place(awkward_tensors()))
    copier = ready(gpu, image)
    image.start(copier).wait()
    assert image.is_right()

    targets = place([torch.zeros(t.shape, dtype=t.dtype) for t in image.batch.tensors])
    restoring = copier.sink(targets)
    assert image.scatter(restoring) == []
    image.expected[:] = bytes(len(image.expected))  # The window may be reused at once.
    restoring.finish()
    assert list(map(bytes_of, targets)) == list(map(bytes_of, image.batch.tensors))
    assert gpu.count(call) and not gpu.count("pageable copies")


def test_small_tensors_share_launches_and_copies_and_the_slot_is_pinned_once(gpu):
    image = Image([gpu.to_device(noise(100 + i % 9)) for i in range(2000)])
    copier = ready(gpu, image)
    names = ("cuLaunchKernel", "pinned copies", "cuMemHostRegister_v2")
    before = [gpu.count(name) for name in names]
    copier.pin(image.memory, [GPU])
    image.start(copier).wait()
    assert image.is_right()
    assert [gpu.count(name) - count for name, count in zip(names, before, strict=True)] == [9, 1, 0]
    copier.unpin(image.memory)
    assert gpu.count("cuMemHostUnregister") == gpu.count("pins")


def training_step_is_saved(gpu, first, *, removed=None, own_stream=False, foreground=False):
    """Saves between two optimizer steps, neither of which has run when the save is enqueued.

    `first` says which stream the device happens to run first: "training" or "copy".
    """
    tensors = weights(gpu)
    image = Image(tensors)
    copier = ready(gpu, image, stream_ordered=foreground)
    image.expect([tensor + 1 for tensor in tensors])
    if own_stream:
        gpu.streams[GPU] = gpu.new_stream(GPU)

    def step():
        gpu.streams[GPU].enqueue(lambda: [tensor.add_(1) for tensor in tensors])

    def without(wait, call):
        return gpu.without(call) if removed == wait else nullcontext()

    with without("checksums follow the copy", "cuEventSynchronize"):
        with gpu.held():
            step()
            with without("the copy follows training", "cuStreamWaitEvent"):
                copy = image.start(copier, background=not foreground)
            if not foreground:
                with without("training follows the copy", "cuStreamWaitEvent"):
                    copy.guard()
            step()
            assert gpu.count("waits by the holder") == 0
            if first == "training":
                gpu.streams[GPU].advance()
        copy.wait()
    saved = image.is_right()
    image.start(copier).wait()  # Leave nothing on the side stream.
    return saved


@both_copy_paths
@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("foreground", [False, True])
def test_an_overlapped_copy_sees_one_step_and_the_host_never_waits(gpu, own_stream, foreground):
    for first in ("training", "copy"):
        assert training_step_is_saved(gpu, first, own_stream=own_stream, foreground=foreground)


@pytest.mark.parametrize(
    ("wait", "first"),
    [
        ("the copy follows training", "copy"),
        ("training follows the copy", "training"),
        ("checksums follow the copy", "copy"),
    ],
)
def test_removing_any_wait_fails_that_test(gpu, wait, first):
    assert not training_step_is_saved(gpu, first, removed=wait)


@both_copy_paths
def test_after_a_foreground_copy_any_stream_may_write(gpu):
    tensors = spread(gpu, [noise(n) for n in range(1000, 1009)])
    image = Image(tensors)
    copier = ready(gpu, image)

    def copy_then_write():
        copy = image.start(copier, background=False)
        for tensor in tensors:
            tensor.zero_()
        return copy

    with ThreadPoolExecutor(1) as thread, gpu.held():
        started = thread.submit(copy_then_write)
        gpu.await_count("waits by others", 1)
        assert not wait([started], timeout=0.1).done
    started.result().wait()
    assert image.is_right()


def test_a_device_that_sees_pinned_memory_at_other_addresses_gets_no_batch(gpu):
    image = Image(weights(gpu))
    with gpu.without("cuDeviceGetAttribute"):  # Leaves the answer at 0.
        image.start(ready(gpu, image)).wait()
    assert image.is_right() and gpu.count("cuDeviceGetAttribute") and not gpu.count(BATCH)


@both_copy_paths
def test_sources_live_until_the_copy_ends_and_no_longer(gpu):
    source = gpu.to_device(noise(300_000))
    image, storage = Image([source]), StorageWeakRef(source.untyped_storage())
    copier = ready(gpu, image)
    with gpu.held():
        copy = image.start(copier)
        source.data = torch.zeros_like(source)
        copy.guard()
        assert not storage.expired() and not copy.done()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda call: call(), [copy.wait, copy.guard] * 4))
    assert image.is_right() and storage.expired() and copy.done()


@both_copy_paths
def test_a_dropped_copy_is_finished_even_after_close(gpu):
    image = Image(weights(gpu))
    copier = ready(gpu, image)
    copy = image.start(copier)
    copier.close()
    del copy
    position, nbytes = image.batch.offsets[2], image.batch.sizes[2]
    assert image.memory[position : position + nbytes] == bytes_of(image.batch.tensors[2])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_worker_forked_in_mid_copy_makes_no_driver_call(gpu):
    image = Image(weights(gpu))
    copier = ready(gpu, image)
    with gpu.held():
        copy = image.start(copier)
        if not (pid := os.fork()):
            try:
                copier.close()
                del copy, copier, image
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0  # The double aborts if a child calls it.
    copy.wait()
    assert image.is_right()


@both_copy_paths
def test_a_restore_follows_earlier_work_and_a_rewrite_wins(gpu):
    image = Image(weights(gpu))
    targets = [gpu.to_device(torch.ones_like(tensor)) for tensor in image.batch.tensors]
    restoring = Copier(runtime=gpu).sink(targets)
    gpu.streams[GPU].enqueue(lambda: [target.zero_() for target in targets])
    image.expected[900_000] ^= 1
    assert image.scatter(restoring) == [900_000 // BLOCK_BYTES]
    image.expected[900_000] ^= 1
    assert image.scatter(restoring, [(3, 900_000 - image.batch.offsets[3], 900_000, 1)]) == []
    restoring.finish()
    gpu.streams[GPU].advance()
    assert all(map(torch.equal, targets, image.batch.tensors))


@both_copy_paths
def test_a_cast_goes_up_converted_from_pinned_memory(gpu):
    image = Image([torch.randn(n) for n in (700_001, 5, 3000, 40_000, 7, 100_000, 9)])
    dtypes = [torch.bfloat16, torch.float64, torch.float32] * 2 + [torch.float16]
    wanted = [tensor.to(dtype) for tensor, dtype in zip(image.batch.tensors, dtypes, strict=True)]
    targets = spread(gpu, list(map(torch.zeros_like, wanted)))
    casts = [one if one.dtype == torch.float32 else Cast(one, torch.float32) for one in targets]
    restoring = Copier(runtime=gpu).sink(casts)
    image.expected[900_000] ^= 1
    assert image.scatter(restoring) == [900_000 // BLOCK_BYTES]
    image.expected[900_000] ^= 1
    assert image.scatter(restoring) == []
    restoring.finish()
    assert all(map(torch.equal, targets, wanted)) and not gpu.count("pageable copies")


@both_copy_paths
def test_readers_share_a_sink_with_overlapping_unaligned_runs(gpu):
    image = Image([noise(1 << 20)])
    targets = spread(gpu, [torch.zeros(400_003, dtype=torch.uint8) for _ in range(9)])
    restoring = Copier(runtime=gpu).sink(targets)

    def read(part):
        runs = [(t, part * 50_000, 5001 + 7 * t + part * 50_000, 50_000) for t in range(9)]
        return image.scatter(restoring, runs)

    with ThreadPoolExecutor(4) as threads:
        assert not any(threads.map(read, range(8)))
    restoring.finish()
    for t, target in enumerate(targets):
        assert bytes_of(target) == image.expected[5001 + 7 * t :][:400_000] + bytes(3)


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(
    "runs",
    [
        [(1, 0, 0, 1)],
        [(-1, 0, 0, 1)],
        [(0, -1, 0, 1)],
        [(0, 99, 0, 2)],
        [(0, 0, 0, -1)],
        [(0, 2**63 - 1, 0, 2)],
        [(0, 0, -1, 1)],
        [(0, 0, (2 << 20) - 1, 2)],
        [(0, 0, 2**63 - 1, 2)],
        [(0, 0, 64, 1), (0, 1, 0, 1)],
    ],
)
def test_runs_out_of_bounds_write_nothing(gpu, on_gpu, runs):
    target = gpu.to_device(noise(100)) if on_gpu else noise(100)
    restoring = Copier(runtime=gpu).sink([target])
    with pytest.raises(InvalidArgument, match="a run"):
        Image([]).scatter(restoring, runs)
    restoring.finish()
    assert torch.equal(target, noise(100))


@pytest.mark.parametrize(
    ("gpu", "broken", "message"),
    [
        ({}, "cuLaunchKernel", "read wrong bytes.*Using torch"),
        ({"version": 12000}, "cuMemcpyHtoDAsync_v2", "wrote wrong bytes.*Using torch"),
        ({}, BATCH, "Using single copies"),
    ],
    indirect=["gpu"],
)
def test_the_self_check_catches_a_call_that_silently_does_nothing(gpu, broken, message):
    image = Image(weights(gpu))
    rng = torch.get_rng_state(), np.random.get_state()[1].copy()
    with gpu.without(broken), pytest.warns(CheckpointWarning, match=message):
        image.start(Copier(runtime=gpu)).wait()
    assert image.is_right()
    assert torch.equal(rng[0], torch.get_rng_state()) and (rng[1] == np.random.get_state()[1]).all()


def test_without_a_driver_torch_copies(gpu):
    gpu.driver_library = "libmithril-absent.so"
    image = Image(weights(gpu))
    with pytest.warns(CheckpointWarning, match="libmithril-absent.so") as caught:
        image.start(ready(gpu, image)).wait()
    assert image.is_right() and len(caught) == 2


@pytest.mark.parametrize(
    ("gpu", "call"),
    [({"version": 12000} if call.startswith(("cuMemcpyD", "cuMemcpyH")) else {}, call) for call in FALLIBLE],
    indirect=["gpu"],
)
def test_whichever_driver_call_fails_the_bytes_are_right_or_an_error_says_otherwise(gpu, call):
    sources = weights(gpu)
    image = Image(sources)
    originals = [source.clone() for source in sources]

    def save_and_restore(copier):
        image.memory[:] = b"\xaa" * len(image.memory)
        targets = [gpu.to_device(torch.zeros_like(source)) for source in sources]
        copier.pin(image.memory, [GPU])
        copy = image.start(copier)
        copy.guard()
        gpu.streams[GPU].enqueue(lambda: [source.zero_() for source in sources])
        gpu.streams[GPU].enqueue(lambda: list(map(torch.Tensor.copy_, sources, originals)))
        gpu.streams[GPU].advance()
        copy.wait()
        assert image.is_right()
        restoring = copier.sink(targets)
        assert image.scatter(restoring) == []
        restoring.finish()
        assert all(map(torch.equal, targets, originals))

    for nth in range(1, 100):
        gpu.fail(call, nth)
        copier = Copier(1, runtime=gpu)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CheckpointWarning)
            try:
                save_and_restore(copier)
            except CheckpointError as error:
                # Past its first part, a copy is in flight.
                assert f"cuda:0 failed: {call.removesuffix('_v2')}" in str(error)
                save_and_restore(copier)
        copier.close()
        if gpu.count("faults") < nth:
            break
    assert 1 < nth < 99


def test_a_failure_in_flight_drops_the_snapshot_for_every_waiter(gpu):
    image = Image(weights(gpu))
    copier = ready(gpu, image)
    gpu.fail("cuEventSynchronize")
    copy = image.start(copier)
    with pytest.warns(CheckpointWarning, match="Using torch"):
        for _ in range(2):
            with pytest.raises(SnapshotDropped, match=r"cuda:0.*DOUBLE_ERROR \(999\)"):
                copy.wait()
    image.start(copier).wait()
    assert image.is_right()


@both_copy_paths
def test_through_the_checkpointer_every_step_is_exact_and_the_host_never_waits(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("mithril_ckpt.checkpointer.Copier", partial(Copier, runtime=gpu))
    model = torch.nn.ParameterList([gpu.to_device(torch.zeros(n)) for n in (10, 200_000)])
    model.register_buffer("seen", gpu.to_device(torch.zeros(3)))
    state = {"model": model, "optim": OptimizerDouble(model.parameters(), gpu)}

    def train():
        gpu.streams[GPU].enqueue(lambda: model.seen.data.add_(1))
        state["optim"].step()

    with mc.Checkpointer(tmp_path / "run", overlap=True) as ckpt:
        ckpt.restore(state)
        ckpt.save(0, state).wait()
        train()
        for step in (1, 2):
            with gpu.held():
                handle = ckpt.save(step, state)
                train()
                assert gpu.count("waits by the holder") == 0
                gpu.streams[GPU].advance()
            handle.wait()
        for step in (2, 1):
            ckpt.restore(state, step=step)
            assert all((tensor == step).all() for tensor in model.state_dict().values())


@pytest.mark.parametrize("sign", ["no step seen", "capturable", "captured", None])
def test_a_step_that_a_graph_may_replay_finds_the_copy_guarded(gpu, tmp_path, monkeypatch, sign):
    monkeypatch.setattr("mithril_ckpt.checkpointer.Copier", partial(Copier, runtime=gpu))
    model = torch.nn.ParameterList([gpu.to_device(torch.zeros(200_000))])
    optimizer = OptimizerDouble(model.parameters(), gpu)
    optimizer.param_groups[0]["capturable"] = sign == "capturable"
    state = {"model": model, "optim": optimizer}
    with mc.Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.save(0, state).wait()
        if sign != "no step seen":
            with monkeypatch.context() as patch:
                patch.setattr("mithril_ckpt.save.optimizer_hooks._is_capturing", lambda: sign == "captured")
                optimizer.step()
        saved = gpu.to_host(model[0].data)
        with gpu.held():
            handle = ckpt.save(1, state)
            gpu.streams[GPU].enqueue(lambda: model[0].data.add_(1))  # A replay: no hook and no version.
            gpu.streams[GPU].advance()
        handle.wait()
    # With no sign of a graph the copy overlaps, so this write does reach it.
    assert torch.equal(mc.load(tmp_path)["model"]["0"], saved) == (sign is not None)


def test_a_graph_that_is_captured_in_mid_copy_cannot_tear_it(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("MITHRIL_COPY_BYTES_PER_S", "1")
    monkeypatch.setattr("mithril_ckpt.checkpointer.Copier", partial(Copier, runtime=gpu))
    model = torch.nn.ParameterList([gpu.to_device(torch.zeros(1 << 20))])
    state = {"model": model, "optim": OptimizerDouble(model.parameters(), gpu)}
    with mc.Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.save(0, state).wait()
        state["optim"].step()
        ckpt.save(1, state)
        gpu.await_count("bytes copied", gpu.count("bytes enqueued"))  # As torch.cuda.graph does first.
        monkeypatch.setattr("mithril_ckpt.save.optimizer_hooks._is_capturing", lambda: True)
        state["optim"].step()
        gpu.streams[GPU].advance()  # The first replay.
    assert mc.load(tmp_path, 1)["model"]["0"].unique().tolist() == [1]


@both_copy_paths
@pytest.mark.parametrize("infinity", [False, True])
def test_nan_and_infinity_are_found_in_what_has_landed(gpu, infinity):
    tensors = [torch.ones(shape).t() for _ in range(3) for shape in ((9,), (200_001,), (90, 70))]
    for value, tensor in zip([torch.nan, torch.inf, 1, 1] * 2 + [torch.nan], tensors, strict=True):
        tensor[(-1,) * tensor.ndim] = value
    image = Image(spread(gpu, tensors))
    copier = ready(gpu, image)
    image.scan(infinity=infinity)
    image.start(copier).wait()
    assert image.is_right() and image.batch.flags.tolist() == [1, infinity, 0, 0] * 2 + [1]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_step_is_marked_by_what_the_device_held_at_its_save(gpu, tmp_path, monkeypatch, overlap):
    monkeypatch.setattr("mithril_ckpt.checkpointer.Copier", partial(Copier, runtime=gpu))
    weight = gpu.to_device(torch.zeros(1 << 18))
    state = {"weight": weight, "optim": OptimizerDouble([weight], gpu)}
    with pytest.warns(CheckpointWarning, match="weight"), mc.Checkpointer(tmp_path, overlap=overlap) as ckpt:
        ckpt.save(0, state, durable=True).wait()
        gpu.streams[GPU].enqueue(lambda data=weight.data: data[-1:].fill_(torch.nan))
        ckpt.save(1, state, durable=True).wait()
        assert [one.healthy for one in ckpt.steps()] == [True, False]


def test_slots_go_on_the_numa_node_of_the_gpu(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_PCI_DEVICES", tmp_path)
    copier = Copier(runtime=gpu)
    assert copier.numa_node([GPU]) is None
    for bus, node in (("a0", 3), ("a1", 1)):
        (tmp_path / f"0000:{bus}:00.0").mkdir()
        (tmp_path / f"0000:{bus}:00.0/numa_node").write_text(f"{node}\n")
    assert copier.numa_node([torch.device("cpu"), GPU]) == 3
    assert copier.numa_node([GPU, OTHER_GPU]) is None
    assert describe_copy_paths(gpu)["cuda:1"] == "native CUDA, batched copies, NUMA node 1"
    (tmp_path / "0000:a0:00.0/numa_node").write_text("-1\n")
    assert copier.numa_node([GPU]) is None


def test_the_real_runtime_drives_torchs_own_stream_classes():
    cpu, runtime = torch.device("cpu"), Runtime()
    backend, image = TorchBackend(runtime, cpu, "test"), Image(awkward_tensors())
    plan = make_plan(image.batch.tensors, locate(image.batch.tensors), image.batch.offsets)
    download = backend.download(plan, image.memory, runtime.current_stream(cpu))
    download.guard(runtime.current_stream(cpu))
    download.wait()
    with torch.inference_mode():
        targets = [torch.zeros(tensor.shape, dtype=tensor.dtype) for tensor in plan.tensors]
    upload = UploadPlan(targets, locate(targets).addresses, image.runs())
    backend.upload(upload, image.memory, runtime.current_stream(cpu)).wait()
    assert list(map(bytes_of, targets)) == list(map(bytes_of, plan.tensors))
