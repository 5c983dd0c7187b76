"""What a benchmark run is asked to measure. No torch."""

from typing import Any

from msgspec import Struct

from mithril_ckpt.errors import InvalidArgument

DEFAULT_ROWS = (
    *("snapshot", "first", "overlap", "small", "disk", "restore", "peer", "remote", "training", "memory"),
    *("frozen", "frozen-peer", "follow"),
)
ROWS = (*DEFAULT_ROWS, "parity")  # That one takes minutes, and more memory than any other.
PARITY_NODES = 8
FOLLOWERS = 4
# The rows that play nodes, whatever the ranks.
NODES = {"peer": 2, "frozen-peer": 2, "follow": 1 + FOLLOWERS, "parity": PARITY_NODES}
PARITY_SHRINKS_BY = 5
MIXES = ("gpt2", "small", "large")
GPT2_BYTES = 1_493_278_288  # GPT-2 small with its AdamW state.
LEAST_BYTES = 100_000


class BenchSettings(Struct, frozen=True):
    """`size_bytes` is the state of all ranks together."""

    size_bytes: int = GPT2_BYTES
    mix: str = "gpt2"
    ranks: int = 1
    device: str = "cpu"
    rows: tuple[str, ...] = DEFAULT_ROWS
    repeats: int = 5
    saves: int = 1000

    def __post_init__(self) -> None:
        for name, given, known in (
            ("--mix", [self.mix], MIXES),
            ("--device", [self.device], ("cpu", "cuda")),
            ("--rows", self.rows or [""], ROWS),
        ):
            if unknown := [one for one in given if one not in known]:
                raise InvalidArgument(f"{name} does not take {unknown[0]!r}. Choose from {', '.join(known)}.")
        for name, least in (("ranks", 1), ("repeats", 1), ("saves", 10)):
            if getattr(self, name) < least:
                raise InvalidArgument(f"--{name} must be {least} or more, not {getattr(self, name)}")
        if self.size_bytes < LEAST_BYTES * self.ranks:
            raise InvalidArgument(f"--size must be at least {LEAST_BYTES // 1000} kB for each rank")

    @property
    def node_bytes(self) -> int:
        """The state of each node of the parity row. By default it is over a hundred huge pages."""
        return self.size_bytes // PARITY_SHRINKS_BY


class WorkerConfig(Struct, frozen=True):
    """What one launch of workers is to run. It travels on their stdin, because it may hold credentials."""

    settings: BenchSettings
    rows: tuple[str, ...]
    world: int
    folder: str
    remote: str | None = None
    storage_options: dict[str, Any] = {}
    fingerprints: list[int] = []  # By rank, of the state that new processes are to restore.
    contender: str = ""  # The one whose first save new processes are to time.
