"""The CUDA path on real hardware: `pytest -m gpu`."""

import warnings

import numpy as np
import pytest
import torch

import mithril_ckpt as mc
from mithril_ckpt.snapshot.backends import PIN_BYTES
from mithril_ckpt.snapshot.casting import Cast
from mithril_ckpt.snapshot.copier import Copier, describe_copy_paths
from mithril_ckpt.snapshot.copy_plan import Batch
from mithril_ckpt.snapshot.runtime import Runtime
from mithril_ckpt.tiers.shared_memory import Region
from tests.gpu.card import ON_GPU, keep_busy
from tests.support.images import Image, awkward_tensors, bytes_of, noise

pytestmark = [
    *ON_GPU,
    # Falling back is right for a user, but here it would hide the fault.
    pytest.mark.filterwarnings("error:.*(native CUDA path|Batched copies|Cannot pin|is full)"),
]
GPU = torch.device("cuda", 0)


@pytest.fixture(params=["native", "torch"], autouse=True)
def backend(request, monkeypatch):
    monkeypatch.setenv("MITHRIL_CUDA", "1" if request.param == "native" else "0")
    return request.param


def moved(tensor, device):
    """With its strides and offset, which `.to()` would change."""
    storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).to(device).untyped_storage()
    empty = torch.empty(0, dtype=tensor.dtype, device=device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def pinned_copier(image, **options):
    copier = Copier(**options)
    copier.pin(image.memory, {tensor.device for tensor in image.batch.tensors})
    return copier


def test_the_self_check_passes(backend):
    assert describe_copy_paths()[str(GPU)].startswith(backend)


@pytest.mark.parametrize("everywhere", [False, True], ids=["one GPU", "every GPU and the host"])
def test_round_trip(everywhere):
    places = [*Runtime().visible_devices(), "cpu"] if everywhere else [GPU]
    large = [noise(PIN_BYTES + (40 << 20)), noise(5000, 3000, dtype=torch.float32).t()]
    originals = [*awkward_tensors(), *large, *(noise(1 + i) for i in range(1000))]
    image = Image([moved(tensor, places[i // 3 % len(places)]) for i, tensor in enumerate(originals)])
    copier = pinned_copier(image)
    image.start(copier).wait()
    assert image.is_right()

    targets = [torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in image.batch.tensors]
    keep_busy(GPU, 0.5)
    for target in targets:
        target.view(-1).view(torch.uint8).zero_()
    sink = copier.sink(targets)
    assert image.scatter(sink) == []
    sink.finish()
    assert list(map(bytes_of, targets)) == list(map(bytes_of, originals))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_cast_equals_torchs_on_the_device(dtype):
    image = Image([torch.randn(n) for n in (5, 30_000_001, 1000)])
    targets = [torch.empty(t.shape, dtype=dtype, device=GPU) for t in image.batch.tensors]
    sink = Copier().sink([Cast(target, torch.float32) for target in targets])
    assert image.scatter(sink) == []
    sink.finish()
    assert all(map(torch.equal, targets, (t.to(GPU).to(dtype) for t in image.batch.tensors)))


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("background", [False, True])
def test_a_copy_sees_one_step_and_the_host_never_waits(own_stream, background):
    tensors = [noise(n).to(GPU) for n in (100, 256 << 20, 200)]
    image = Image(tensors)
    copier = pinned_copier(image, stream_ordered=True)
    image.start(copier).wait()
    for tensor in tensors:
        tensor.add_(1)  # Loading a kernel for the first time waits for the device.
    image.expect([tensor.cpu() + 1 for tensor in tensors])
    stream = torch.cuda.Stream() if own_stream else torch.cuda.current_stream()
    with torch.cuda.stream(stream):
        keep_busy(GPU, 0.5)
        for tensor in tensors:
            tensor.add_(1)
        copy = image.start(copier, background=background)
        if background:
            copy.guard()
        for tensor in tensors:
            tensor.add_(1)
        assert not stream.query() and not copy.done()
    copy.wait()
    stream.synchronize()
    assert image.is_right()


@pytest.mark.parametrize("backend", ["native"], indirect=True)
def test_the_trainers_own_copy_passes_a_long_one():
    source, loss = torch.ones(4 << 30, dtype=torch.uint8, device=GPU), torch.ones((), device=GPU)
    batch = Batch([source], np.array([0]), np.array([source.nbytes]), 0, source.nbytes)
    memory, crcs = Region.allocate(source.nbytes).view, np.empty(source.nbytes >> 20, np.uint32)
    copier = Copier()
    copier.pin(memory, [GPU])
    loss.item()
    copy = copier.start(batch, memory, 1 << 20, crcs, background=True)
    assert [loss.item() for _ in range(3)] == [1, 1, 1] and not copy.done()
    copy.wait()
    assert np.frombuffer(memory, np.uint8).min() == 1 and len(set(crcs.tolist())) == 1


def test_a_freed_source_is_not_reused_before_its_copy():
    image = Image([noise(256 << 20).to(GPU)])
    copier = pinned_copier(image)
    keep_busy(GPU, 0.5)
    copy = image.start(copier)
    image.batch.tensors.clear()
    torch.zeros(256 << 20, dtype=torch.uint8, device=GPU)
    copy.wait()
    assert image.is_right()


def test_data_loader_workers_forked_after_pinning():
    image = Image([noise(8 << 20).to(GPU)])
    copier = pinned_copier(image)
    copy = image.start(copier)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        loader = iter(torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork"))
    copy.wait()
    image.batch.tensors[0].add_(1)
    image.expect(image.batch.tensors)
    image.start(copier).wait()
    assert image.is_right() and [int(item) for item in loader] == [0, 1, 2, 3]


def make_state(seed, fused):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(512, 4096), torch.nn.BatchNorm1d(4096), torch.nn.Dropout(0.1)]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(4096, 512)).to(GPU)
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), fused=fused), "rng": mc.RNG()}


def train_step(state):
    state["optim"].zero_grad()
    state["model"](torch.randn(64, 512, device=GPU)).square().mean().backward()
    state["optim"].step()


@pytest.mark.parametrize(("overlap", "fused"), [(False, False), (True, False), (True, True)])
def test_a_resumed_run_is_bit_identical(tmp_path, overlap, fused):
    with torch.cuda.stream(torch.cuda.Stream()):
        state = make_state(1, fused)
        with mc.Checkpointer(tmp_path / "run", overlap=overlap, keep=6) as ckpt:
            assert ckpt.restore(state) is None
            for step in range(1, 7):
                train_step(state)
                ckpt.save(step, state)

        resumed = make_state(2, fused)
        with mc.Checkpointer(tmp_path / "run") as ckpt:
            assert ckpt.restore(resumed, step=3).step == 3
        for _ in range(3):
            train_step(resumed)
        loaded = mc.load(tmp_path / "run", keys=["model"])["model"]
        for name, tensor in state["model"].state_dict().items():
            assert bytes_of(resumed["model"].state_dict()[name]) == bytes_of(tensor) == bytes_of(loaded[name])


@pytest.mark.parametrize("overlap", [False, True])
def test_nan_and_an_overflow_on_the_device_mark_the_step(tmp_path, overlap):
    state = make_state(1, fused=True)
    train_step(state)
    weight, bias = state["model"][0].weight, state["model"][3].bias
    writes = [
        (state["model"][1].running_var, torch.inf),
        (weight.detach(), torch.nan),  # Copied directly.
        (state["optim"].state[bias]["exp_avg_sq"], torch.inf),  # Packed by the kernel.
    ]
    with (
        pytest.warns(mc.CheckpointWarning, match="0.weight"),
        mc.Checkpointer(tmp_path, overlap=overlap) as ckpt,
    ):
        for step, (tensor, value) in enumerate(writes):
            keep_busy(GPU, 0.1)
            tensor.view(-1)[-1:].fill_(value)
            ckpt.save(step, state, durable=True).wait()
            tensor.view(-1)[-1:].fill_(1)
        assert [one.healthy for one in ckpt.steps()] == [True, False, False]


def test_an_overlapped_save_and_the_next_optimizer_step_do_not_wait_for_the_device(tmp_path):
    state = make_state(1, fused=True)
    with mc.Checkpointer(tmp_path / "run", overlap=True, slots=3) as ckpt:
        ckpt.restore(state)
        train_step(state)
        for step in (1, 2, 3):  # Until every slot is pinned.
            ckpt.save(step, state).wait()
            train_step(state)
        keep_busy(GPU, 0.5)
        busy = torch.cuda.current_stream().record_event()
        ckpt.save(4, state)
        train_step(state)
        assert not busy.query()


def test_steps_that_a_graph_replays_are_not_torn(tmp_path):
    weight = torch.nn.Parameter(torch.zeros(64 << 20, device=GPU))
    weight.grad = torch.full_like(weight, -1)
    optimizer, graph = torch.optim.SGD([weight], lr=1), torch.cuda.CUDAGraph()
    optimizer.step()
    with torch.cuda.graph(graph):
        optimizer.step()
    with mc.Checkpointer(tmp_path, overlap=True) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, {"weight": weight, "optim": optimizer})
            graph.replay()
    assert all((mc.load(tmp_path, step)["weight"] == step).all() for step in (1, 2, 3))


def test_a_graph_that_is_captured_in_mid_copy_cannot_tear_it(tmp_path, monkeypatch):
    monkeypatch.setenv("MITHRIL_COPY_BYTES_PER_S", "1")
    weight = torch.nn.Parameter(torch.zeros(64 << 20, device=GPU))
    weight.grad = torch.full_like(weight, -1)
    optimizer, graph = torch.optim.SGD([weight], lr=1, fused=True), torch.cuda.CUDAGraph()
    with mc.Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.save(0, {"weight": weight, "optim": optimizer}).wait()
        optimizer.step()
        ckpt.save(1, {"weight": weight, "optim": optimizer})
        with torch.cuda.graph(graph):
            optimizer.step()
        graph.replay()
    assert (mc.load(tmp_path, 1)["weight"] == 1).all()
