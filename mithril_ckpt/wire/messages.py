"""Everything that trainers and agents say to each other, and the records that those messages carry."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from mithril_ckpt import errors
from mithril_ckpt.format import events
from mithril_ckpt.format.parity import Parity, ParityGroup
from mithril_ckpt.format.pieces import Count, PartName, Receipt, RunId, SnapshotId
from mithril_ckpt.format.records import Claim

TierName = Literal["memory", "peer", "local", "remote"]
TIERS: tuple[TierName, ...] = ("memory", "peer", "local", "remote")
DURABLE: tuple[TierName, ...] = ("local", "remote")
Tiers = frozenset[TierName]
MAX_SLOTS = 64
LONGEST_POLL_S = 5.0  # A reader that has died holds a thread of the agent for that long.
# What an agent can do. Each level has all of the one before.
SHARES_PARTS = 2  # And knows parity, and a single slot.
SCALES = 3  # Keeps other replicas' private state, needs to know only its neighbours, and knows marks.
PREPARES = 4  # Makes slots in the background, and lets them grow.
ABILITY = PREPARES
NumaNode = Annotated[int, Meta(ge=-1, le=1 << 20)] | None
Port = Annotated[int, Meta(ge=0, le=65535)]
Folder = Annotated[str, Meta(pattern=r"\A/[^\x00]*\Z")]
Positive = Annotated[int, Meta(gt=0)]
Rate = Annotated[float, Meta(gt=0)]


class Node(Struct, frozen=True):
    """A failure domain, its agent's TCP address (none on a one-node job) and its ranks."""

    name: str
    rack: str = ""
    host: str = ""
    port: Port = 0
    ranks: tuple[int, ...] = ()
    ability: int = 1  # Of its agent.
    for_readers: tuple[str, Port] | None = None  # With `serve=True`, its agent's second address.


class AgentSettings(Struct, frozen=True):
    """The Checkpointer options that agents act on. An interval is set only for a timed schedule."""

    storage_options: dict[str, Any] = {}
    local_dir: Folder | None = None
    keep: Positive | None = 3
    keep_every: Positive | None = None
    peers: Count = 0
    peer_bytes_per_s: Rate | None = None
    local_interval_s: float | None = None
    remote_interval_s: float | None = None
    parity_group: Annotated[int, Meta(ge=2, le=128)] | None = None
    one_slot: bool = False
    keep_local: Positive | None = None  # None: as `keep`.

    def __repr__(self) -> str:
        """Without the credentials, since crash reporters print local variables."""
        shown = {name: getattr(self, name) for name in self.__struct_fields__ if name != "storage_options"}
        return f"AgentSettings({shown})"


class JobSpec(Struct, frozen=True):
    """The ranks that write one generation of one epoch. The first node's agent coordinates.

    That one is told of all `nodes`. Another may be told only of the first, itself and its `partners`.
    """

    claim: Claim
    generation: Count
    nodes: tuple[Node, ...]
    secret: str
    settings: AgentSettings
    # Snapshots of earlier epochs that stay in RAM until this job has a complete one.
    inherited: tuple[SnapshotId, ...] = ()
    left_out: Count = 0  # How many nodes are not listed.
    partners: tuple[str, ...] = ()  # If any are left out: its peers, or its parity group in order.

    @property
    def node_count(self) -> int:
        return len(self.nodes) + self.left_out

    @property
    def term(self) -> tuple[int, int]:
        return self.claim.epoch, self.generation

    @property
    def peers(self) -> int:
        return min(self.settings.peers, self.node_count - 1)

    @property
    def has_parity(self) -> bool:
        return bool(self.peers and self.settings.parity_group)

    def wrote(self, snapshot: SnapshotId) -> bool:
        return (snapshot.epoch, snapshot.generation) == self.term

    def serves_on(self, name: str) -> bool:
        return any(node.name == name and node.for_readers for node in self.nodes)


class SnapshotStatus(Struct, frozen=True, omit_defaults=True):
    """What is known of a snapshot. Every set only grows, so two statuses merge in any order."""

    snapshot: SnapshotId
    bound: Tiers = frozenset()  # The tiers that it is to reach.
    complete: Tiers = frozenset()
    failed: Tiers = frozenset()
    reason: str = ""
    scheduled: Tiers = frozenset()  # Of `bound`, those where it counts towards `keep`. Elsewhere it is extra.
    final: bool = False  # The job closed at this step, and had not been told to stop.
    not_finite: str = ""  # Where a rank has NaN or infinity. Known to all by the time that it is complete.

    @property
    def pending(self) -> Tiers:
        return self.bound - self.complete - self.failed


class TierFault(Struct, frozen=True):
    """A tier that keeps failing on a node."""

    tier: TierName
    node: str
    message: str
    transient: bool
    attempts: int
    age_s: float
    pruning: bool = False  # It concerns only old steps. New ones are stored, so this is no outage.
    full: bool = False  # The local tier is short of room. Nothing waits for that: steps go past it.


class Lag(Struct, frozen=True):
    """The ranks (the first few of `count`) that a snapshot still waits for in a tier."""

    snapshot: SnapshotId
    tier: TierName
    ranks: tuple[int, ...]
    count: int


class Member(Struct, frozen=True):
    """A rank of the ranks that opened one Checkpointer together, whom `group` names."""

    group: str
    rank: int


class JobHealth(Struct, frozen=True, omit_defaults=True):
    """The job's health. `progress` changes whenever any agent moves bytes or hears of a piece."""

    progress: int = 0
    faults: tuple[TierFault, ...] = ()
    lags: tuple[Lag, ...] = ()
    successor: Claim | None = None
    dead: tuple[Member, ...] = ()  # A few that left their agent without closing, before an agreed stop.


class HeldPiece(Struct, frozen=True):
    """A piece that a trainer saved, and its slot if that has not been reused."""

    receipt: Receipt
    manifest: bytes
    slot: int | None
    base: int | None = None  # The region with its declared part, whose descriptor comes along.


class Holdings(Struct, frozen=True):
    """What one tier of one node holds of a run."""

    receipts: list[Receipt] = []
    committed: list[SnapshotId] = []
    parity: list[Parity] = []
    nodes: tuple[Node, ...] = ()  # For a survey `of_job`: those that hold the pieces.


class Message(Struct, tag=True, rename={"status": "fate", "statuses": "fates", "health": "pulse"}):
    """Tags and field names on the wire never change: an agent may outlive an upgrade of its trainers."""


# Replies.


class Done(Message):
    """Success, with nothing more to say."""


class Failure(Message):
    kind: str
    message: str
    transient: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, errors.CheckpointError):
            kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
            return cls(kind.__name__, str(error), getattr(error, "transient", False))
        return cls("CheckpointError", f"{type(error).__name__}: {error}")

    def error(self) -> errors.CheckpointError:
        if self.kind == "StorageError":
            return errors.StorageError(self.message, transient=self.transient)
        kind = getattr(errors, self.kind, None)
        if isinstance(kind, type) and issubclass(kind, errors.CheckpointError):
            return kind(self.message)
        return errors.CheckpointError(self.message)


# Proof of the secret, first on every TCP connection.


class Proof(Message):
    nonce: bytes = b""
    mac: bytes = b""


# A trainer's session, on the Unix socket.


class Attach(Message):
    local_dir: Folder | None
    starts_agents: bool = True  # Whether it would start another, should this one go.
    member: Member | None = None


class Attached(Message):
    pid: int
    adopts: bool = False  # It knows `Adopt`.
    ability: int = 1


class Ping(Message):
    """Answered by `Done`."""


class Listen(Message):
    host: Annotated[str, Meta(min_length=1)]  # An empty one would mean every address.
    port: Port
    secret: str
    for_readers: bool = False  # From outside the job. They get a port of their own.


class Listening(Message):
    port: int


class Begin(Message):
    """Start writing as a rank of `job`. The rest, with the slots' descriptors, is for a new agent."""

    job: JobSpec
    rank: int
    statuses: list[SnapshotStatus] = []
    held: list[HeldPiece] = []
    granted: int | None = None
    kept: list[SnapshotId] | None = None  # From `Slots`; None until this job has reserved its slots.


class Reserve(Message):
    """Asks for `Slots`. One that is `hurried` may get fewer. The rest are made after the next `Filled`."""

    count: Annotated[int, Meta(gt=0, le=MAX_SLOTS)]
    nbytes: Positive
    numa_node: NumaNode = None
    grows: bool = False  # The trainer maps a slot again once it has grown. An earlier release would not.
    hurried: bool = False


class Adopt(Message):
    """Asks for the `Slots` at hand that this `Reserve` is likely to give. Nothing is allocated or granted."""

    coming: Reserve


class Prepare(Message):
    """Like `Adopt`, with no reply. An agent that has no slots and no writers makes them in the background."""

    coming: Reserve


class Prepared(Message):
    """Comes with the descriptors of slots that the next `Reserve` is likely to give, to be mapped by then."""


class Slots(Message):
    """A writer's slots; a descriptor comes with each. Any earlier grant is void."""

    slots: list[int]
    kept: list[SnapshotId] = []  # Snapshots of earlier jobs that are in some of them, and stay for now.


class WantSlot(Message):
    """A writer with one slot is granted it only when it asks, so that its last step stays until then."""


class WantBase(Message):
    """For a declared part: a `fresh` region, or else those at hand that may hold the same bytes."""

    nbytes: Positive
    fresh: bool
    numa_node: NumaNode = None


class Bases(Message):
    """A descriptor comes for each."""

    count: int


class Filled(Message):
    """The granted slot now holds `piece`, or nothing if the snapshot was dropped."""

    status: SnapshotStatus
    piece: HeldPiece | None


class StatusChanged(Message, tag="Learn"):
    status: SnapshotStatus
    last: bool = False  # The job stops here and may not have long, so the newest steps go first.


class Repair(Message):
    """Copy pieces that this agent holds to other nodes."""

    orders: list[tuple[Receipt, Node]]
    secret: str
    bytes_per_s: Rate | None


class Rebuild(Message):
    """Take a lost node's position in a parity group, from what `nodes` hold."""

    run: RunId
    snapshot: SnapshotId
    group: ParityGroup
    position: Count
    nodes: tuple[Node, ...]
    secret: str
    bytes_per_s: Rate | None

    def __post_init__(self) -> None:
        if self.position >= self.group.size:
            raise ValueError("the position is outside the group")


class Leave(Message):
    """A clean close. With `rescue`, first push everything held to the durable tiers."""

    rescue: bool = False


class Left(Message):
    exiting: bool


class Update(Message, tag="Status", omit_defaults=True):
    """Pushed to a writer when anything changes. `blocker` is why no slot is granted."""

    statuses: list[SnapshotStatus] = []
    health: JobHealth = JobHealth()
    granted: int | None = None
    blocker: tuple[SnapshotId, TierName] | None = None
    fenced: str = ""


# Reads, on either socket. A piece stays leased until its connection closes, opens another or sends `Release`.


class Survey(Message):
    """List the pieces in a tier."""

    run: RunId
    tier: Literal["memory", "local"]
    by_agent: bool = False  # So no restore will choose from the answer.
    of_job: bool = False  # Asks a coordinator for all pieces of its job's newest step in memory instead.


class Surveyed(Message):
    holdings: Holdings


class AwaitStep(Message):
    """Answered by `NewestStep`, as soon as a snapshot after `after` is complete in memory."""

    run: RunId
    after: SnapshotId | None
    timeout_s: Annotated[float, Meta(ge=0, le=LONGEST_POLL_S)]


class NewestStep(Message):
    """Without receipts at the timeout, and at once from an agent that `coordinates` no such job."""

    coordinates: bool
    receipts: list[Receipt] = []
    nodes: tuple[Node, ...] = ()


class Open(Message):
    receipt: Receipt
    tier: Literal["memory", "local"]
    guest: bool = False  # It gets no descriptor, and its lease ends as soon as a trainer needs the slot.


class Opened(Message):
    """On the Unix socket, a slot's descriptor comes with this, and one for each shared part."""

    slot: int | None
    part_offsets: list[Count] = []


class Release(Message):
    """Ends the lease. It gets no reply."""


class ReadManifest(Message):
    """Answered by `ManifestBytes`."""


class ManifestBytes(Message):
    data: bytes


class NameParts(Message):
    """Answered by `PartNames`."""


class PartNames(Message):
    names: list[PartName]


class Read(Message):
    """Answered by `Bytes` messages, each followed by that many raw bytes, until the span is sent."""

    start: Count
    stop: Count


class Bytes(Message):
    count: Annotated[int, Meta(gt=0)]


class Describe(Message):
    """Answered by `Description`."""


class Description(Message):
    pid: int
    node: str
    root: str
    held_bytes: int
    trainers: int
    local_dirs: list[str]


class StoreHeld(Message, tag="Store"):
    """Answered by `Unstored`. With `rescue`, what running trainers have saved so far goes to the root."""

    rescue: bool


class Unstored(Message):
    """An agent that exits sends this once more, unasked. `lost` is a newest step that has no good copy."""

    done: bool
    steps: list[int]
    progress: int
    fault: TierFault | None
    lost: int | None


class TakeOver(Message):
    """Answered by `Done` at once, and again, with the lock and the listening socket, as the agent exits."""


# Between agents, on TCP.


class Push(Message):
    """Offer a peer copy. After `Ready` the image follows as raw bytes; `Done` means that it is held."""

    receipt: Receipt
    manifest: bytes
    repair: bool = False
    scheduled: Tiers = frozenset()  # From its status. A repair may go to a node that never heard that.
    part_names: list[PartName] = []
    connections: Annotated[int, Meta(gt=0, le=64)] = 1  # That the sender has open to this peer for it.


class Ready(Message):
    """The peer has a slot for the image. The shared parts that it has already are left out."""

    has_parts: list[int] = []
    cuts: list[Count] = []  # Where in the image each stripe but the first begins.
    ticket: str = ""  # For their `Stripe`s.


class Stripe(Message):
    """On another connection than the `Push`: the raw bytes of that stripe follow. It gets no reply."""

    ticket: str
    number: Count


class Follow(Message):
    """Open the link to the coordinator: `Report` goes up and `Announce` comes down."""

    run: RunId
    term: tuple[int, int]
    node: str


class Report(Message, omit_defaults=True):
    statuses: list[SnapshotStatus] = []
    arrivals: list[tuple[Receipt, TierName]] = []
    health: JobHealth = JobHealth()
    seen: int = 0
    deleted: int | None = None  # How many orders on this link it is done with. None if it takes none.


class Announce(Message):
    statuses: list[SnapshotStatus]
    health: JobHealth
    version: int
    delete: list[tuple[SnapshotId, list[Count]]] = []  # An order: these ranks' pieces in the root.


# Heartbeats and fencing, for replica groups.


class ShareLifeline(Message, tag="Vigil"):
    """On the Unix socket, with the memory of the trainer's `Lifeline`."""

    token: str


class WatchTrainer(Message, tag="Watching"):
    """Answered by a `Heartbeat` at each interval, until the trainer that gave `token` has exited."""

    token: str
    interval_s: Annotated[float, Meta(gt=0, le=1e9)]


class Heartbeat(Message):
    state: Literal["running", "stopped", "exited"]


class Fence(Message):
    """Stop these ranks of one generation."""

    generation: int
    ranks: tuple[int, ...]
    reason: str


class KeepPrivate(Message):
    """A rank's private state, as it differs from the last on this connection. Answered by `Done`."""

    owner: tuple[str, int]
    generation: int
    step: int
    ended: bool  # It is from the step's end, and not from its vote.
    changed: dict[str, bytes]
    dropped: list[str]


class AskPrivate(Message):
    """Answered by `KeptPrivate`."""

    owner: tuple[str, int]
    step: int


class KeptPrivate(Message):
    """The latest that the agent has of that step. `units` is None if it has nothing."""

    units: dict[str, bytes] | None = None
    ended: bool = False
    generation: int = -1


# The event log. A trainer's three get no reply.


class OpenLog(Message):
    """Keep a page for this trainer."""

    claim: Claim
    start: events.Start
    interval_s: Annotated[float, Meta(ge=0.001, le=1e9)]
    storage_options: dict[str, Any]


class LogEntry(Message, omit_defaults=True):
    mark: events.Mark | None = None
    fault: events.ReplicaFault | None = None
    recovery: events.Recovery | None = None
    straggler: events.Straggler | None = None


class LogExit(Message, tag="Farewell"):
    cause: events.Cause
    detail: str = ""
    stalled_s: events.Seconds = 0.0


class GetEvents(Message, tag="Inquire"):
    """With a term, asks which of that job's ranks went first. Without, asks for the pages."""

    term: tuple[int, int] | None = None


class AgentEvents(Message, tag="Findings"):
    run: str | None
    term: tuple[int, int] | None
    vitals: events.Vitals
    pages: list[events.Page]
    gone: events.Ending | None
