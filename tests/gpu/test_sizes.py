"""What shows only at real sizes: a long copy beside training, and a card without room."""

from contextlib import contextmanager

import pytest
import torch

import mithril_ckpt as mc
from mithril_ckpt.format.pieces import MAX_STEP
from mithril_ckpt.tiers.shared_memory import available_bytes
from tests.gpu.card import fill, finish_stream, free_bytes, keep_busy, watch_engine
from tests.gpu.jobs import Job, assert_same_tensors

_SLOTS = 2


class LargeState:
    """Parameters that hold whole numbers, to which each step adds one: no clone is needed to check them."""

    def __init__(self, device, wanted_bytes):
        self.device, self.facts = device, {}
        self._numel = 64 << 20 if device.type == "cuda" else 1 << 10
        count = -(-wanted_bytes // (256 << 20))
        limits = {"the card's": 0.8 * free_bytes(device), "the host's": 0.8 * available_bytes() / _SLOTS}
        for name, room_bytes in limits.items():
            if (fitting := max(1, room_bytes // (4 * self._numel))) < count:
                count = int(fitting)
                self.facts["scaled_down"] = f"{name} free memory is too little for {wanted_bytes / 1e9:g} GB"
        self.facts["state_bytes"] = count * 4 * self._numel
        self.weights = torch.nn.ParameterList(map(self._first_values, range(count)))
        gradient = torch.full_like(self.weights[0], -1)
        for weight in self.weights:
            weight.grad = gradient
        self.optimizer = torch.optim.SGD(self.weights.parameters(), lr=1, foreach=False)
        self.state = {"model": self.weights, "optim": self.optimizer}

    def _first_values(self, seed):
        generator = torch.Generator(self.device).manual_seed(seed)
        return torch.randint(1 << 23, (self._numel,), generator=generator, device=self.device).float()

    def warm_up(self, ckpt):
        """Writes each slot once, which waits until it is pinned. Returns the next step, which it takes."""
        assert ckpt.restore(self.state) is None, "the run is not new"
        self.optimizer.step()
        for step in range(1, _SLOTS + 1):
            self.finish(ckpt.save(step, self.state))
        return _SLOTS + 1

    def finish(self, handle):
        """Steps at once, so that a copy that the optimizer does not wait for is torn."""
        self.optimizer.step()
        handle.wait("memory")

    def assert_restores(self, ckpt, step):
        for weight in self.weights:
            weight.detach().zero_()
        restored = ckpt.restore(self.state)
        assert (restored.step, list(restored.bytes_by_tier)) == (step, ["memory"]), restored
        for index, weight in enumerate(self.weights):
            got, want = weight.detach(), self._first_values(index) + step
            assert torch.equal(got.view(torch.int32), want.view(torch.int32)), f"tensor {index} is wrong"


@contextmanager
def in_memory(root):
    with mc.Checkpointer(root, overlap=True, slots=_SLOTS, remote_every=MAX_STEP) as ckpt:
        yield ckpt
        ckpt.save(MAX_STEP - 1, {"ended": True})  # Closing stores the newest step, so make that one small.


def _save_30_gb(me, device, root):
    large = LargeState(device, 30 * 10**9)
    with watch_engine() as watched, in_memory(root) as ckpt:
        step = large.warm_up(ckpt)
        is_busy = keep_busy(device, 2)
        handle = ckpt.save(step, large.state)
        assert is_busy(), "save returned only once the device had done the work that came before it"
        large.finish(handle)
        large.assert_restores(ckpt, step)
    watched.assert_native(device)
    return large.facts


def test_a_save_of_30_gb_returns_while_the_device_is_busy(launch, device, tmp_path, record_property):
    for fact in launch.process().call(_save_30_gb, device, tmp_path).items():
        record_property(*fact)


def _run_forward_beside_a_copy(me, device, root):
    job = Job(device, seed=1)
    job.loss()  # Loading a kernel for the first time waits for the device.
    large, overtook = LargeState(device, 4 * 10**9), []
    with watch_engine() as watched, in_memory(root) as ckpt:
        first = large.warm_up(ckpt)
        for step in range(first, first + 3):  # A pause of the host could outlast one copy.
            keep_busy(device, 0.1)
            handle = ckpt.save(step, large.state)
            for _ in range(2):  # One is enqueued before the copy begins, and one in the middle of it.
                job.loss()
                finish_stream(device)
            overtook.append(not watched.background_copies[-1].done())
            large.finish(handle)
        large.assert_restores(ckpt, step)
    watched.assert_native(device)
    assert any(overtook) or device.type != "cuda", "the forward passes ended only after the copy"
    return large.facts


def test_with_one_connection_a_forward_pass_ends_before_the_copy(launch, device, tmp_path, record_property):
    process = launch.process(fresh=device.type == "cuda", CUDA_DEVICE_MAX_CONNECTIONS="1")
    for fact in process.call(_run_forward_beside_a_copy, device, tmp_path).items():
        record_property(*fact)


def _save_on_a_full_card(me, device, root, holder):
    job, expected = Job(device, seed=1), {}
    with watch_engine() as watched, mc.Checkpointer(root, overlap=True, keep=None) as ckpt:
        ckpt.restore(job.state)
        job.step()
        expected[1] = job.snapshot()
        filler = fill(device)
        if holder == "cache":
            filler.clear()
        ckpt.save(1, job.state).wait()
        if holder == "tensors" and device.type == "cuda":
            said = watched.warnings()
            assert any("is full" in text for text in said), f"no warning says that the card is full: {said}"
            watched.caught.clear()
        filler.clear()
        for step in range(2, 6):
            if holder == "tensors":
                watched.backends.clear()  # It looks for room only now and then, so the last save counts.
            job.step()
            expected[step] = job.snapshot()
            ckpt.save(step, job.state)
        job.step()
    watched.assert_native(device)
    for step, tensors in expected.items():
        mc.load_into(job.state, root, step)
        assert_same_tensors(job.snapshot(), tensors, f"step {step}")


@pytest.mark.parametrize("holder", ["cache", "tensors"])
def test_the_first_save_on_a_full_card(launch, device, tmp_path, holder):
    """What torch's cache holds is given back. If tensors hold it, torch copies until there is room."""
    launch.process().call(_save_on_a_full_card, device, tmp_path, holder)
