"""The ways from a job's state to another job. Each has `save(job)` and `restore(job)`."""

import contextlib
import io
import itertools
import shutil
from datetime import timedelta

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

import mithril_ckpt as mc
from mithril_ckpt.cli.convert import export
from mithril_ckpt.convert.importing import read_foreign
from mithril_ckpt.integrations.dcp import MithrilReader, MithrilWriter
from mithril_ckpt.integrations.torchft import Transport
from tests.differential.jobs import load_state_dicts, marked, state_dicts, unmarked

_PATIENCE = timedelta(seconds=60)
_USES = 200  # Of one run. Each restore begins an epoch, and the next one lists them all.


class Engine:
    """The Checkpointers and transports that cases share, since starting an agent costs more than a case."""

    def __init__(self, folder):
        self.folder, self.steps = folder, itertools.count(1)
        self.sender, self.receiver = Transport(), Transport()
        self._runs = {}

    def run(self, overlap):
        root, ckpt, uses = self._runs.get(overlap, (None, None, _USES))
        if uses == _USES:
            self.end_run(overlap)
            root, uses = self.folder / f"run-{next(self.steps)}", 0
            ckpt = mc.Checkpointer(root, overlap=overlap, remote_every=10**9, keep=2)
        self._runs[overlap] = root, ckpt, uses + 1
        return root, ckpt

    def recover(self, overlap):
        """After a restore that failed midway, a Checkpointer refuses to save until one has succeeded."""
        try:
            self._runs[overlap][1].restore({})
        except mc.CheckpointError:
            self.end_run(overlap)

    def end_run(self, overlap):
        if overlap in self._runs:
            root, ckpt, _ = self._runs.pop(overlap)
            ckpt.close()
            shutil.rmtree(root, ignore_errors=True)

    def close(self):
        for overlap in list(self._runs):
            self.end_run(overlap)
        self.sender.shutdown()
        self.receiver.shutdown()


class Reference:
    def save(self, job):
        self.file = io.BytesIO()
        torch.save(state_dicts(job.parts), self.file)

    def restore(self, job):
        load_state_dicts(job.parts, torch.load(io.BytesIO(self.file.getvalue()), weights_only=False))


class Restore:
    live = True  # Whether the engine sees the objects that it restores into.
    overlap = False
    durable = False

    def __init__(self, engine):
        self.engine = engine
        self.root, self.ckpt = engine.run(self.overlap)

    def save(self, job):
        self.step = next(self.engine.steps)
        self.handle = self.ckpt.save(
            self.step, marked(job.draws, job.state(live=self.live)), durable=self.durable
        )

    def restore(self, job):
        self.handle.wait("remote" if self.durable else "memory")
        state = marked(job.draws, job.state(live=True))
        assert self.fill(state).skipped == []
        job.take(unmarked(state))

    def fill(self, state):
        return self.ckpt.restore(state)


class Overlap(Restore):
    overlap = True

    def save(self, job):
        super().save(job)
        if job.writes_outside_its_optimizers():
            self.handle.wait_copied()


class LoadInto(Restore):
    durable = True

    def fill(self, state):
        return mc.load_into(state, self.root, self.step)


class Load(Restore):
    live = False
    durable = True

    def restore(self, job):
        state = job.state(live=False)
        saved = self.read()
        for key, part in state.items():
            if isinstance(part, torch.nn.Module):
                _add_compiled_names(part, saved[key])
        load_state_dicts(state, saved)
        job.take(state)

    def read(self):
        self.handle.wait("remote")
        return mc.load(self.root, self.step)


def _add_compiled_names(model, saved):
    """Our keys are canonical, and a model with compiled parts loads only those with their wrappers' names."""
    for name, module in model.named_modules():
        if hasattr(module, "_orig_mod"):
            inside = f"{name}._orig_mod"
            for table in (saved, getattr(saved, "_metadata", {})):
                if not any(key.startswith(inside) for key in table):
                    for key in [key for key in table if f"{key}.".startswith(f"{name}.")]:
                        table[inside + key.removeprefix(name)] = table.pop(key)


class Export(Load):
    def read(self):
        return torch.load(self.exported(), weights_only=False)

    def exported(self):
        self.handle.wait("remote")
        file = self.engine.folder / "exported.pt"
        file.unlink(missing_ok=True)
        with contextlib.redirect_stdout(io.StringIO()):
            export(str(self.root), str(file), step=str(self.step))
        return file


class ExportAndImport(Export):
    live = True

    def restore(self, job):
        """As `mithril import` does, but into the run that is open."""
        _, imported = read_foreign(self.exported(), key=None, strip_prefix="", trust_pickle=False)
        self.handle = self.ckpt.save(next(self.engine.steps), imported, durable=True)
        Restore.restore(self, job)


class Torchft(Load):
    def save(self, job):
        self.step = next(self.engine.steps)
        self.engine.sender.send_checkpoint([1], self.step, state_dicts(job.state(live=False)), _PATIENCE)

    def read(self):
        return self.engine.receiver.recv_checkpoint(0, self.engine.sender.metadata(), self.step, _PATIENCE)


class Dcp(Restore):
    def save(self, job):
        with _unwrapped_errors():
            dcp.save(job.state(live=False), storage_writer=self.writer())

    def restore(self, job):
        state = job.state(live=False)
        if "history" in state:
            state["history"] = None  # Of a dict, dcp.load reads only the keys that it already has.
        with _unwrapped_errors():
            dcp.load(state, storage_reader=self.reader())
        job.take(state)

    def writer(self):
        return MithrilWriter(self.ckpt, next(self.engine.steps))

    def reader(self):
        return MithrilReader(self.ckpt)


class DcpFiles(Dcp):
    """DCP without our adapters."""

    def writer(self):
        return dcp.FileSystemWriter(self.engine.folder / "dcp", sync_files=False)

    def reader(self):
        return dcp.FileSystemReader(self.engine.folder / "dcp")


@contextlib.contextmanager
def _unwrapped_errors():
    try:
        yield
    except CheckpointException as error:
        raise error.failures[0][0] from None


ROUTES = {
    "restore": Restore,
    "overlap": Overlap,
    "load_into": LoadInto,
    "load": Load,
    "export": Export,
    "import": ExportAndImport,
    "torchft": Torchft,
    "dcp": Dcp,
}
