"""Small states and training loops whose right value at any step is known, and ways to look at a run."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

import mithril_ckpt as mc
from mithril_ckpt.format import paths
from mithril_ckpt.tiers.root import Root

NEVER = 10**9  # As a schedule.


def state_at(step, size=50_000, salt=0):
    generator = torch.Generator().manual_seed(1000 * salt + step)
    return {"weights": torch.randn(size, generator=generator), "step": step}


def assert_holds(state, step, salt=0):
    expected = state_at(step, len(state["weights"]), salt)
    assert state["step"] == step
    assert torch.equal(state["weights"], expected["weights"])


def restore_and_check(ckpt, step=None, size=50_000, salt=0, **options):
    state = state_at(0, size)
    restored = ckpt.restore(state, step, **options)
    assert_holds(state, restored.step, salt)
    return restored


def save_steps(ckpt, steps, size=50_000, salt=0, **options):
    """The handle of the last."""
    for step in steps:
        handle = ckpt.save(step, state_at(step, size, salt), **options)
    return handle


def committed(root, storage_options=None):
    return [snapshot.step for snapshot in Root.at(root, storage_options).committed()]


def local_folder(local_dir):
    (folder,) = Path(local_dir).iterdir()
    return folder


def piece_folder(folder, step, rank=0):
    (snapshot,) = [s for s in Root.at(folder).started() if s.step == step]
    return Path(folder, paths.piece_folder(snapshot, rank))


def flip_bit(path, position=100):
    """In place, so it works on a slot too. A negative position counts from the end."""
    with open(path, "r+b") as file:
        position = file.seek(position, os.SEEK_END if position < 0 else os.SEEK_SET)
        byte = file.read(1)
        file.seek(position)
        file.write(bytes([byte[0] ^ 1]))


def slot_files(pid):
    """Those of an agent or trainer of this test. One that is still being made may be missing."""
    slots = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "mithril-slot" in str(path.readlink()) and (status := path.stat()).st_size:
                slots[status.st_ino] = path
    return list(slots.values())


def damage_slots(pid, position=100):
    """Flip a bit in each. Returns how many there were."""
    slots = slot_files(pid)
    for path in slots:
        flip_bit(path, position)
    return len(slots)


class Training:
    """Dropout, BatchNorm, AdamW and a schedule: everything that a sloppy resume would get wrong."""

    def __init__(self, seed=0, wrap=lambda model: model, data_seed=None):
        torch.manual_seed(seed)
        layers = nn.Linear(24, 70), nn.BatchNorm1d(70), nn.Dropout(0.2), nn.ReLU(), nn.Linear(70, 2)
        self.model = wrap(nn.Sequential(*layers))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.9)
        self.state = {"model": self.model, "optim": self.optimizer, "sched": self.scheduler, "rng": mc.RNG()}
        torch.manual_seed(seed if data_seed is None else data_seed)

    def step(self):
        self.optimizer.zero_grad()
        self.model(torch.randn(8, 24)).square().mean().backward()
        self.optimizer.step()
        self.scheduler.step()

    def tensors(self, buffers=True):
        found = dict(self.model.named_buffers()) if buffers else {}
        for name, parameter in self.model.named_parameters():
            found[name] = parameter
            found |= {f"{name}.{key}": value for key, value in self.optimizer.state[parameter].items()}
        return {name.removeprefix("module."): tensor.detach() for name, tensor in found.items()}

    def digest(self, buffers=True):
        """Of whole tensors, so it is the same under any sharding."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors(buffers).items()):
            whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
            digest.update(name.encode() + whole.numpy().tobytes())
        return digest.hexdigest()


# For tests.support.processes.


def open_run(me, root, **options):
    if "local_dir" in options:
        options["local_dir"] = Path(options["local_dir"], os.environ.get("MITHRIL_NODE", ""))
    me.ckpt = mc.Checkpointer(root, **options)


def close_run(me):
    me.ckpt.close()


def save_and_wait(me, steps, tier="memory", **options):
    me.handle = save_steps(me.ckpt, steps, **options)
    if tier:
        me.handle.wait(tier)


def restore_there(me, step=None, **options):
    return restore_and_check(me.ckpt, step, **options)
