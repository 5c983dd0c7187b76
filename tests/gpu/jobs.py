"""Small training jobs whose kernels are deterministic, and the bit-for-bit check that they all go through."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import mithril_ckpt as mc
from tests.gpu.card import keep_busy, watch_engine
from tests.support.sameness import assert_same

_STEPS, _RESUMED_FROM = 4, 2


class Job:
    """AdamW on a model with buffers and dropout. On a GPU its copy outlasts a forward and backward pass."""

    def __init__(self, device, seed, **adamw):
        self.device = device
        self.width = width = 1024 if device.type == "cuda" else 16
        torch.manual_seed(seed)
        layers = nn.Linear(width, 4 * width), nn.BatchNorm1d(4 * width), nn.Dropout(0.1)
        self.model = self.wrap(nn.Sequential(*layers, nn.Linear(4 * width, width)).to(device))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **adamw)
        self.state = {"model": self.model, "optim": self.optimizer, "rng": mc.RNG()}
        self.update = self.optimizer.step

    def wrap(self, model):
        return model

    def loss(self):
        return self.model(torch.randn(64, self.width, device=self.device)).square().mean()

    def step(self):
        self.optimizer.zero_grad(set_to_none=False)  # A graph reads the gradients where they were.
        self.loss().backward()
        self.update()

    def snapshot(self):
        """Clones of this rank's tensors, which the host does not wait for."""
        tensors = dict(self.model.state_dict())
        for name, parameter in self.model.named_parameters():
            tensors |= {f"{name}/{key}": value for key, value in self.optimizer.state[parameter].items()}
        return {
            name: (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().clone()
            for name, tensor in sorted(tensors.items())
        }


class CapturableJob(Job):
    def __init__(self, device, seed):
        super().__init__(device, seed, capturable=device.type == "cuda")


class GraphedJob(CapturableJob):
    """A CUDA graph replays the optimizer's step: no hook runs, and a restore must keep every address."""

    def __init__(self, device, seed):
        super().__init__(device, seed)
        self.step()
        self._addresses = self._find_addresses()
        if device.type == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.optimizer.step()
            self.update = graph.replay

    def step(self):
        assert not self.optimizer.state or self._find_addresses() == self._addresses, "a tensor has moved"
        super().step()

    def _find_addresses(self):
        owned = [(p, p.grad, *self.optimizer.state[p].values()) for p in self.model.parameters()]
        return {tensor.data_ptr() for tensors in owned for tensor in tensors}


class CompiledJob(Job):
    def __init__(self, device, seed):
        super().__init__(device, seed)
        self.update = self.wrap(lambda: self.optimizer.step())

    def wrap(self, model):
        return torch.compile(model, backend="inductor" if self.device.type == "cuda" else "eager")


class ShardedJob(Job):
    def wrap(self, model):
        mesh = init_device_mesh(self.device.type, (torch.distributed.get_world_size(),))
        for module in (model[0], model[3], model):
            fully_shard(module, mesh=mesh)
        return model


def assert_same_tensors(got, want, where):
    got, want = ({name: tensor.cpu() for name, tensor in side.items()} for side in (got, want))
    assert_same(got, want, where)


def check_saves_and_resume(make_job, root):
    """Overlapped saves hold each step exactly, and a job that resumes from one ends as the first job did."""
    job, expected = make_job(seed=1), {}
    with watch_engine() as watched:
        with mc.Checkpointer(root, overlap=True, keep=None) as ckpt:
            assert ckpt.restore(job.state) is None, "the run is not new"
            for step in range(1, _STEPS + 1):
                job.step()
                expected[step] = job.snapshot()
                keep_busy(job.device, 0.1)  # So that the next step is enqueued before this copy begins.
                ckpt.save(step, job.state)
            job.step()
        end = job.snapshot()

        resumed = make_job(seed=2)
        for step, tensors in expected.items():
            mc.load_into(resumed.state, root, step)
            assert_same_tensors(resumed.snapshot(), tensors, f"step {step}")
        with mc.Checkpointer(root) as ckpt:
            ckpt.restore(resumed.state, _RESUMED_FROM)
        for _ in range(_RESUMED_FROM, _STEPS + 1):
            resumed.step()
        assert_same_tensors(resumed.snapshot(), end, "the end of the resumed job")
    watched.assert_native(job.device)
