"""Other checkpointers, each on the fastest settings that were found for it."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.utils._pytree import tree_leaves

from mithril_ckpt.bench.contenders import Contender
from mithril_ckpt.bench.harness import Bench, Trial
from mithril_ckpt.bench.limits import sync_path
from mithril_ckpt.bench.workloads import Workload

_WRITE_THREADS = 4
_TIMEOUT = timedelta(minutes=10)


class TorchSave(Contender):
    def __init__(self, bench: Bench, work: Workload) -> None:
        super().__init__("torch.save + fsync", bench, work)

    def save(self) -> None:
        self.step += 1
        self.path.mkdir(parents=True, exist_ok=True)
        torch.save(self.work.plain(), self.path / f"{self.bench.rank}.pt")
        sync_path(self.path / f"{self.bench.rank}.pt")

    def load(self) -> None:
        loaded = torch.load(self.path / f"{self.bench.rank}.pt", "cpu", weights_only=True, mmap=True)
        for target, source in zip(tree_leaves(self.work.plain()), tree_leaves(loaded), strict=True):
            if isinstance(target, torch.Tensor):
                target.copy_(source)

    def load_trial(self, *, cold: bool = False) -> Trial:
        return replace(super().load_trial(cold=cold), name="torch.load, mmap")


class Dcp(Contender):
    """`dcp.save` and `dcp.load`, which reach storage sooner than `async_save` does."""

    def __init__(self, bench: Bench, work: Workload, name: str = "DCP") -> None:
        super().__init__(name, bench, work)

    def writer(self) -> dcp.StorageWriter:
        return dcp.FileSystemWriter(self.path, thread_count=_WRITE_THREADS)

    def reader(self) -> dcp.StorageReader:
        return dcp.FileSystemReader(self.path)

    def save(self) -> None:
        self.step += 1
        dcp.save(self.work.plain(), storage_writer=self.writer())

    def load(self) -> None:
        dcp.load(self.work.plain(), storage_reader=self.reader())


class RemoteDcp(Dcp):
    def _place(self) -> tuple[str, dict[str, Any]]:
        return f"{self.bench.config.remote}/dcp/{self.step}", self.bench.config.storage_options

    def writer(self) -> dcp.StorageWriter:
        url, options = self._place()
        return FsspecWriter(url, thread_count=_WRITE_THREADS, **options)

    def reader(self) -> dcp.StorageReader:
        url, options = self._place()
        # One request per file. With the default read-ahead it fetches most bytes several times.
        cache = {"default_cache_type": "all"} if url.startswith("s3://") else {}
        return FsspecReader(url, **cache | options)


class _Discarding(dcp.FileSystemWriter):
    """For rows that time only the stall, where the engine writes nothing either."""

    def write_data(self, *_: Any) -> Any:
        done: torch.futures.Future[list[Any]] = torch.futures.Future()
        done.set_result([])
        return done

    def finish(self, *_: Any, **__: Any) -> None:
        pass


def reusable_stager(options: StagingOptions) -> DefaultStager:
    stager = DefaultStager(options)
    if torch.__version__ < "2.13":  # It closes itself after each use, and the next one fails.
        vars(stager._state_dict_stager)["close"] = lambda: None
    return stager


class AsyncDcp(Dcp):
    """`stager` is "default" (new buffers at each save), "reused", or "background" (reused, on a thread)."""

    def __init__(self, bench: Bench, work: Workload, stager: str, *, writes: bool = False) -> None:
        super().__init__(bench, work, f"DCP, {stager} stager")
        on_gpu = work.device.type == "cuda"
        options = StagingOptions(on_gpu, False, stager == "background", on_gpu)
        self._stager = None if stager == "default" else reusable_stager(options)
        self._writes = writes
        self._staged: Future[Any] | None = None
        self._written: Future[Any] | None = None

    def writer(self) -> dcp.StorageWriter:
        return super().writer() if self._writes else _Discarding(self.path)

    def save(self) -> None:
        self.wait()  # The last write may still be reading the stager's buffers.
        self.step += 1
        started: Any = dcp.async_save(
            self.work.plain(), storage_writer=self.writer(), async_stager=self._stager
        )
        self._staged = getattr(started, "staging_completion", None)
        self._written = getattr(started, "upload_completion", started)

    def guard(self) -> AbstractContextManager[object]:
        return nullcontext(self._staged and self._staged.result())

    def wait(self) -> None:
        if self._written:
            self._written.result()
        self._staged = self._written = None

    def close(self) -> None:
        self.wait()
        if self._stager:
            self._stager.close()


class TorchCheckpointing(Contender):
    """`staging` is "blocking", "background" or None, which writes from the state itself."""

    def __init__(self, bench: Bench, work: Workload, staging: str | None, *, fsync: bool = True) -> None:
        super().__init__("torch_checkpointing" + (f", {staging} staging" if staging else ""), bench, work)
        package: Any = import_module("torch_checkpointing")
        writing = package.CheckpointWriterConfig(barrier_config=None, write_to_temp_dir=False)
        saving = package.SyncCheckpointSaverConfig(writer_config=writing)
        if staging:
            on_gpu = work.device.type == "cuda"
            stager = package.CheckpointStagerConfig(on_gpu, True, staging == "background", on_gpu)
            saving = package.AsyncCheckpointSaverConfig(writer_config=writing, staging_config=stager)
            saving.process_config.subprocess_init_timeout_secs = _TIMEOUT.seconds
        storage = package.storage.filesystem.LocalFileSystemStorageConfig(use_direct_io=False)
        # It never syncs by itself, and a step in the page cache is not durable.
        callback = _sync_written if fsync else None
        config = package.CheckpointManager.Config(
            save=saving, storage_config=storage, finalize_callback=callback
        )
        self._manager = config.build()
        # Its helper process must not be starting up in another contender's time.
        self._written: Future[Any] | None = self._manager.save(str(self.path), {"started": True})
        self.wait()

    def save(self) -> None:
        self.step += 1
        self._written = self._manager.save(str(self.path), self.work.plain())

    def prepare(self) -> None:
        self._manager.prewarm_staging(self.work.plain())

    def load(self) -> None:
        self._manager.load(str(self.path), into=self.work.plain())

    def guard(self) -> AbstractContextManager[object]:
        return cast(AbstractContextManager[object], self._manager.lock())

    def wait(self) -> None:
        if self._written:
            self._written.result()

    def close(self) -> None:
        self._manager.close()


def torch_checkpointing(
    bench: Bench, work: Workload, staging: str | None, *, fsync: bool = True
) -> list[Contender]:
    """That contender, or none if it is not installed."""
    installed = bench.is_installed("torch_checkpointing")
    return [TorchCheckpointing(bench, work, staging, fsync=fsync)] if installed else []


def _sync_written(written: Any) -> None:
    for path in Path(written.path).rglob("*"):
        sync_path(path)


def torchft_transfer(bench: Bench, state: Callable[[], object]) -> Callable[[], None]:
    """From rank 0 into rank 1's tensors. Its HTTP transport is slower, and listens on every interface."""
    kind = import_module("torchft.checkpointing.pg_transport").PGTransport
    transport = kind(dist.group.WORLD, _TIMEOUT, torch.device("cpu"), state)

    def transfer() -> None:
        if bench.rank == 0:
            transport.send_checkpoint([1], 1, state(), _TIMEOUT)
        else:
            transport.recv_checkpoint(0, transport.metadata(), 1, _TIMEOUT)

    return transfer
