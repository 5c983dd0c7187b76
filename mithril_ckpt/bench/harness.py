"""The one way in which anything is timed: contenders take turns, and the slowest rank sets the time."""

import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist

from mithril_ckpt.bench.results import Role, Series
from mithril_ckpt.bench.settings import WorkerConfig
from mithril_ckpt.bench.workloads import Workload
from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.snapshot.copier import default_threads

# What takes a fraction of a second is cheap to repeat, and is hit hardest by noise.
_QUICK_FACTOR = 3
_LEAST_STEADY_ROUNDS = 5


@dataclass
class Trial:
    """One thing to time. Only `run` counts; if it returns a float, that is its own count of the seconds."""

    name: str
    role: Role
    run: Callable[[], object]
    before: Callable[[], object] = lambda: None
    after: Callable[[], object] = lambda: None
    rounds: int | None = None  # If it is to run less often than the trials that it takes turns with.


class Bench:
    """One rank's clock and workloads, and the current row's folder and cleanup. Main thread only.

    Every rank makes the same calls in the same order, since `time` and `gather` are collective.
    """

    def __init__(self, config: WorkerConfig, rank: int) -> None:
        self.config, self.settings, self.rank = config, config.settings, rank
        self.threads = default_threads()
        self.rounds = self.settings.repeats
        self.quick_rounds = _QUICK_FACTOR * self.rounds
        self.steady_rounds = max(_LEAST_STEADY_ROUNDS, self.rounds)  # For the engine against itself.
        self.device = torch.device("cpu")
        if self.settings.device == "cuda":
            if not torch.cuda.is_available():
                raise InvalidArgument("--device cuda: torch sees no GPU here. Use --device cpu.")
            self.device = torch.device("cuda", rank % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
        # Of its own, because DCP uses the default group from a background thread.
        self._group = dist.new_group(backend="gloo") if config.world > 1 else None
        self._workloads: dict[str, Workload] = {}
        self.folder = Path(config.folder)
        self.skipped: list[str] = []
        self.cleanup = ExitStack()  # Closed when the row ends. After an error the launcher ends what is left.

    def is_installed(self, package: str) -> bool:
        try:
            import_module(package)
        except Exception as error:  # A broken install is as good as none.
            absent = getattr(error, "name", None) == package
            self.skipped.append(package + (" is not installed" if absent else f" does not import: {error}"))
            return False
        return True

    def workload(self, mix: str | None = None) -> Workload:
        """This rank's share of the state, which is built once."""
        mix = mix or self.settings.mix
        if mix not in self._workloads:
            self._workloads.clear()
            self._workloads[mix] = self.new_workload(mix, self.settings.size_bytes)
        return self._workloads[mix]

    def new_workload(self, mix: str, size_bytes: int, *, blank: bool = False) -> Workload:
        return Workload(mix, size_bytes // self.config.world, self.device, self.rank, blank=blank)

    def total_bytes(self, work: Workload) -> int:
        return work.nbytes * self.config.world

    def barrier(self) -> None:
        if self._group:
            dist.barrier(self._group)

    def gather(self, *values: float) -> list[list[float]]:
        """Each of the values, by rank."""
        table = torch.zeros(len(values), self.config.world, dtype=torch.float64)
        table[:, self.rank] = torch.tensor(values, dtype=torch.float64)
        if self._group:
            dist.all_reduce(table, group=self._group)
        return table.tolist()

    def gather_pids(self, pid: int) -> list[int]:
        return [int(one) for one in self.gather(pid)[0]]

    def remove(self, folder: str) -> None:
        """Once every rank is done with it."""
        self.barrier()
        if self.rank == 0:
            shutil.rmtree(folder)

    def time(self, trial: Trial) -> float:
        trial.before()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.barrier()
        started_s = time.perf_counter()
        own_s = trial.run()
        seconds = own_s if isinstance(own_s, float) else time.perf_counter() - started_s
        seconds = max(self.gather(seconds)[0])
        trial.after()
        return seconds

    def take_turns(self, trials: Sequence[Trial], rounds: int) -> list[Series]:
        """A cold round, then `rounds` more. A trial with fewer rounds has them spread evenly."""
        series = [Series(trial.name, trial.role) for trial in trials]
        for number in range(rounds + 1):
            for trial, one in zip(trials, series, strict=True):
                if not number:
                    one.first = self.time(trial)
                elif len(one.samples) * rounds < number * (trial.rounds or rounds):
                    one.samples.append(self.time(trial))
        return series
