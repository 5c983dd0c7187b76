import itertools
import sys
from collections import deque
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

import mithril_ckpt as mc
from mithril_ckpt.recovery import spare_memory
from mithril_ckpt.recovery.checksums import shared_checksum
from mithril_ckpt.state import row_sums
from mithril_ckpt.state.place import Place
from tests.support.host_as_device import host_as_device
from tests.support.images import awkward_tensors, noise
from tests.support.meshes import mesh_seen_by, shard_of
from tests.support.processes import started
from tests.support.saved_images import Images, piece

JOINED = Place(joined=True)


@pytest.fixture(autouse=True, params=["host", "device"])
def transfers(request, monkeypatch):
    monkeypatch.setattr(row_sums, "_SLAB_BYTES", 300_000)
    with host_as_device() if request.param == "device" else nullcontext() as sizes:
        yield sizes


class Scaled(torch.Tensor):
    @staticmethod
    def __new__(cls, codes, scale, stride=None):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, strides=stride)

    def __init__(self, codes, scale, stride=None):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes"], self.scale

    @classmethod
    def __tensor_unflatten__(cls, tensors, scale, shape, stride):
        return cls(tensors["codes"], scale, stride)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


class CountingAdam(torch.optim.Adam):
    """Keeps plain values, and counts its steps in an int, which Adam's load makes a tensor of."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["step"] = int(state.get("step", 0)) + 1
            state["exp_avg_sq"], state["norms"] = parameter.grad.square(), (0.5, float("nan"))
            parameter -= parameter.grad / 100


def build(optimizer=torch.optim.AdamW, steps=0):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    base, gain = nn.Linear(3, 3).requires_grad_(False), torch.randn(2, requires_grad=True)
    stepper = optimizer([*model.parameters(), gain])
    for _ in range(steps):
        (model(torch.randn(8, 4)).square().sum() + gain.sum()).backward()
        stepper.step()
    return {
        "model": model,
        "base": mc.FrozenBase(base),
        "gain": gain,
        "optim": stepper,
        "seen": mc.Replicated({"tokens": steps, "names": {"a", "b", "c"}, "ema": torch.randn(3)}),
        "own": mc.PerRank(nn.Linear(2, 2)),
        "rng": mc.RNG(),
        "epoch": steps,
        "losses": torch.randn(3),
    }


def of(value):
    return shared_checksum({"value": mc.Replicated(value)})


def flip(tensor, bit=0):
    tensor.detach().view(-1).view(torch.uint8)[bit // 8] ^= 1 << bit % 8


def test_every_shared_value_counts():
    state = build(CountingAdam, steps=1)
    moments, seen = state["optim"].state[state["gain"]], state["seen"].value
    sums = [shared_checksum(state)]
    tensors = [*state["model"].parameters(), *state["base"].model.parameters(), state["gain"], seen["ema"]]
    for tensor in [*tensors, *(one["exp_avg_sq"] for one in state["optim"].state.values())]:
        flip(tensor)
        sums.append(shared_checksum(state))
    for holder, key, value in [
        (moments, "step", 2),
        (moments, "step", torch.tensor(3.0)),
        (moments, "step", torch.tensor(3.0 + 2**-50, dtype=torch.float64)),
        (moments, "norms", (0.25, float("nan"))),
        (seen, "tokens", 5),
        (seen, "names", {"a"}),
        (seen, "names", b"x" * 100_000),
        (seen, "names", b"x" * 99_999 + b"y"),
        (seen, "names", np.arange(3)),
    ]:
        holder[key] = value
        sums.append(shared_checksum(state))
    assert len(set(sums)) == len(sums) and all(0 <= one < 2**64 for one in sums)


class SlowSGD(torch.optim.SGD):
    """Keeps slow weights by `id`, beside torch's layout or around it."""

    def __init__(self, parameters, nests):
        super().__init__(parameters, lr=torch.tensor(0.1))
        self.slow, self.nests = {id(one): one.detach().clone() for one in parameters}, nests

    def state_dict(self):
        fast = super().state_dict()
        return {"slow": self.slow, **({"fast": fast} if self.nests else fast)}


@pytest.mark.parametrize("nests", [True, False])
def test_tensors_that_an_optimizer_keeps_in_its_own_way_count(nests):
    models = [nn.Linear(2, 2), nn.Linear(2, 2)]
    models[1].load_state_dict(models[0].state_dict())
    one, other = ({"model": model, "optim": SlowSGD(list(model.parameters()), nests)} for model in models)
    flip(other["optim"].param_groups[0]["lr"])
    assert shared_checksum(one) == shared_checksum(other)
    flip(other["optim"].slow[id(models[1].bias)])
    assert shared_checksum(one) != shared_checksum(other)
    for key in ("model", "optim"):
        one_own, other_own = (state | {key: mc.PerRank(state[key])} for state in (one, other))
        assert shared_checksum(one_own) == shared_checksum(other_own)


def test_nothing_private_counts():
    state = build(steps=1)
    before = shared_checksum(state)
    state["model"](torch.randn(8, 4)).sum().backward()
    state["optim"].param_groups[0]["lr"], state["epoch"] = 7.0, 9
    flip(state["own"].value.weight)
    flip(state["losses"])
    assert shared_checksum(state) == before
    assert of([mc.PerRank(1)]) == of([mc.PerRank(2)]) and shared_checksum({"epoch": 1}) == 0


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.complex128])
def test_every_bit_counts(dtype):
    tensor = noise(3, dtype=dtype)
    sums = {of(tensor)}
    for bit in range(8 * tensor.nbytes):
        flip(tensor, bit)
        sums.add(of(tensor))
        flip(tensor, bit)
    assert len(sums) == 8 * tensor.nbytes + 1


def test_the_place_of_each_value_counts():
    for dtype in (torch.float32, torch.float64):
        values = torch.tensor([1.0, -1.0, 2.0, 0.0], dtype=dtype)
        assert len({of(values[list(order)]) for order in itertools.permutations(range(4))}) == 24
    rows, other = noise(11, 4096, dtype=torch.float32), noise(11, 4096, dtype=torch.int32).view(torch.float32)
    others = [rows.roll(1), rows.roll(1, 0), rows.roll(2, 0), -rows, rows.view(-1), rows.view(torch.int32)]
    assert len({of(one) for one in (rows, *others)}) == 7
    assert of([rows, other + 1]) != of([other + 1, rows])


def test_how_values_lie_in_memory_does_not_count():
    signs = torch.randn(5, dtype=torch.complex64).conj()
    tensors = [*awkward_tensors(), signs, signs.imag, torch.zeros(0, 3), torch.randn(3, 5)[:1, 2]]
    assert of(tensors) == of([torch.empty(one.shape, dtype=one.dtype).copy_(one.detach()) for one in tensors])


def test_containers_and_their_order_do_not_count():
    assert of({"a": [1, 2], "b": [0.5] * 99}) == of({"b": (0.5,) * 99, "c": None, "a": deque([1, 2])})
    assert of([1, 2]) != of([2, 1])


@pytest.mark.filterwarnings("ignore:.*(Sparse|quantize)")
def test_the_parts_of_sparse_quantized_sharded_and_wrapped_tensors_count():
    mesh = mesh_seen_by(0, [0, 1])
    for make in (
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda values: torch.quantize_per_tensor(values, 0.5, 0, torch.qint8),
        lambda values: shard_of(values, mesh, [Shard(0)]),
        lambda values: Scaled(values.char(), 0.5),
        lambda values: Scaled(torch.ones(2, 2), values.sum().item()),
    ):
        assert of(make(torch.eye(2))) == of(make(torch.eye(2))) != of(make(torch.eye(2) * 2))
    assert of(Scaled(torch.eye(2), 0.5)) == of(Scaled(torch.eye(2), 0.5, stride=(1, 2)))


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adagrad, torch.optim.SGD, CountingAdam])
def test_a_restored_replica_agrees_with_the_one_that_trained(optimizer, steps):
    trained, spare, ahead = build(optimizer, steps), build(optimizer), build(optimizer, steps=3)
    images = Images([piece(trained, JOINED)])
    spare["model"] = nn.DataParallel(spare["model"])
    ahead["model"] = torch.compile(ahead["model"], backend="eager")
    spare_memory.allocate_moments(spare, spare_memory.describe_moments(build(optimizer, steps=1)))
    trained["optim"].state[trained["gain"]]  # A look leaves an empty dict.
    for state in (spare, ahead):
        assert shared_checksum(state) != shared_checksum(trained)
        images.restore(state, JOINED)
        assert shared_checksum(state) == shared_checksum(trained)


@pytest.mark.parametrize("transfers", ["device"], indirect=True)
def test_a_device_is_waited_for_once(transfers):
    state = build(steps=1) | {"large": mc.Replicated(torch.ones(1 << 20))}
    shared_checksum(state)
    assert len(transfers) == 1 and transfers[0] < 4096


@pytest.mark.parametrize("transfers", ["host"], indirect=True)
def test_processes_agree_whatever_their_hash_seeds_and_threads(transfers):
    script = (
        "import sys, torch, mithril_ckpt as mc\n"
        "from mithril_ckpt.recovery.checksums import host_bytes, shared_checksum\n"
        "torch.set_num_threads(int(sys.argv[1]))\n"
        "tensor = torch.arange(90_000).view(300, 300).t()\n"
        "state = {key: mc.Replicated([tensor, set('abcdef'), key]) for key in set('uvwxyz')}\n"
        "print(shared_checksum(state))\n"
        "host_bytes.is_on_host = lambda tensor: False\n"
        "print(shared_checksum(state))\n"
    )
    with (
        started([sys.executable, "-c", script, "1"], PYTHONHASHSEED="1") as one,
        started([sys.executable, "-c", script, "3"], PYTHONHASHSEED="2") as other,
    ):
        assert one.stdout.read() == other.stdout.read() and one.wait() == other.wait() == 0
