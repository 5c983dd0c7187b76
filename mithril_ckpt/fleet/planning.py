"""From a fleet and a job to three ways of recovering, their save intervals, and what each would lose."""

import math
from dataclasses import asdict, dataclass, replace

from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.fleet.formulas import daly_interval_s
from mithril_ckpt.fleet.protocol import ProtocolTimes, protocol_times
from mithril_ckpt.fleet.simulation import Fencing, Policy, Shares, Tier, random_faults, simulate

# Enough for goodput to vary by a few tenths of a point between seeds, whatever the fleet's size.
_FAULTS = 20_000
_MAX_STORAGE_INTERVAL_S = 3600.0
_SMALLEST, _LARGEST = 1e-9, 1e15


@dataclass(frozen=True)
class Fleet:
    """The hardware. Bandwidths are in GB/s: storage's for the whole job, the others for each GPU."""

    gpus: int
    mtbi_s: float
    wide_share: float = 0.01
    node_gpus: int = 8
    spare_gpus: int = 0
    repair_s: float = 0.0
    host_gb_s: float = 20.0
    network_gb_s: float = 10.0
    storage_gb_s: float = 100.0

    def __post_init__(self) -> None:
        check_numbers(asdict(self), may_be_zero=("wide_share", "spare_gpus", "repair_s"))
        if self.wide_share > 1:
            raise InvalidArgument(f"wide_share is {self.wide_share}. Give a share from 0 to 1.")


@dataclass(frozen=True)
class Job:
    """The training job. `state_gb` is one copy of the model and optimizer."""

    replica_gpus: int
    state_gb: float = 5670.0
    step_s: float = 5.0
    save_overhead_s: float = 0.1
    detect_s: float = 10.0
    restart_s: float = 300.0
    fence_s: float = 5.0
    spares: int = 0
    blocking_storage: bool = False

    def __post_init__(self) -> None:
        optional = ("save_overhead_s", "detect_s", "restart_s", "fence_s", "spares", "blocking_storage")
        check_numbers(asdict(self), may_be_zero=optional)


@dataclass(frozen=True)
class Outcome:
    strategy: str
    shares: Shares
    goodput_with_spares: float
    """Useful time as a share of all GPUs, the idle spare ones too."""
    gpu_hours_lost: float
    save_every_steps: int
    storage_every_steps: int
    protocol: ProtocolTimes | None = None
    """What a replica group adds to each step and to each recovery."""


def check_numbers(values: dict[str, float], may_be_zero: tuple[str, ...] = ()) -> None:
    for name, value in values.items():
        least = 0 if name in may_be_zero else 1 if name.endswith("gpus") else _SMALLEST
        if not least <= value <= _LARGEST:
            raise InvalidArgument(f"{name} is {value}. Give a number from {least:g} to {_LARGEST:g}.")


def policies(fleet: Fleet, job: Job) -> dict[str, Policy]:
    """Each strategy at its suggested intervals. A lone replica with no spare cannot be fenced."""
    if job.replica_gpus > fleet.gpus:
        raise InvalidArgument(
            f"replica_gpus is {job.replica_gpus}. Give at most the job's {fleet.gpus} GPUs."
        )
    # Replicas share the work of saving one copy of the state, but each must receive all of it.
    stall_s = job.save_overhead_s + job.state_gb / fleet.gpus / fleet.host_gb_s
    peer_lag_s = job.state_gb / fleet.gpus / fleet.network_gb_s
    spread_s = job.state_gb / job.replica_gpus / fleet.network_gb_s
    transfer_s = job.state_gb / fleet.storage_gb_s
    from_memory_s = job.detect_s + job.restart_s + spread_s
    from_storage_s = from_memory_s + transfer_s

    def tier(interval_s: float, lag_s: float, recovery_s: float, multiple_of: int = 1) -> Tier:
        """No sooner than the previous copy has finished."""
        unit_s = job.step_s * multiple_of
        units = max(1, round(interval_s / unit_s), math.ceil(lag_s / unit_s))
        return Tier(units * multiple_of, lag_s, recovery_s)

    own_stall_s, own_lag_s = (stall_s + transfer_s, 0.0) if job.blocking_storage else (stall_s, transfer_s)
    only_storage = tier(daly_interval_s(own_stall_s, fleet.mtbi_s), own_lag_s, from_storage_s)
    rollback = Policy(
        job.step_s,
        own_stall_s,
        only_storage,
        spare_nodes=fleet.spare_gpus // fleet.node_gpus,
        repair_s=fleet.repair_s,
    )
    # Behind memory or replicas, storage only has to answer the wide faults.
    rare_s = _MAX_STORAGE_INTERVAL_S
    if fleet.wide_share >= _SMALLEST:
        rare_s = min(rare_s, daly_interval_s(stall_s, fleet.mtbi_s / fleet.wide_share))
    memory = tier(daly_interval_s(stall_s, fleet.mtbi_s), peer_lag_s, from_memory_s)
    behind_memory = tier(rare_s, transfer_s, from_storage_s, memory.every_steps)
    found = {
        "storage": rollback,
        "memory": replace(rollback, stall_s=stall_s, storage=behind_memory, memory=memory),
    }
    if job.spares or 2 * job.replica_gpus <= fleet.gpus:
        protocol = protocol_times(fleet.gpus, job.replica_gpus)
        pause_s = job.detect_s + job.fence_s + protocol.recovery_s + spread_s
        return_s = job.detect_s + job.restart_s
        fencing = Fencing(job.replica_gpus / fleet.gpus, pause_s, return_s, job.spares, protocol.step_s)
        storage = tier(rare_s, transfer_s, from_storage_s)
        found["fencing"] = replace(
            rollback, step_s=job.step_s + protocol.step_s, stall_s=stall_s, storage=storage, fencing=fencing
        )
    return found


def compare(fleet: Fleet, job: Job, days: float, seed: int = 0) -> list[Outcome]:
    """The long-run average of each strategy under the same faults, with losses scaled to `days`."""
    check_numbers({"days": days})
    duration_s = _FAULTS * fleet.mtbi_s
    faults = random_faults(fleet.mtbi_s, duration_s, fleet.wide_share, seed)
    outcomes = []
    for strategy, policy in policies(fleet, job).items():
        shares = simulate(policy, faults, duration_s)
        idle_gpus = fleet.spare_gpus + (job.spares * job.replica_gpus if policy.fencing else 0)
        outcomes.append(
            Outcome(
                strategy,
                shares,
                goodput_with_spares=shares.goodput * fleet.gpus / (fleet.gpus + idle_gpus),
                gpu_hours_lost=(1 - shares.goodput) * fleet.gpus * days * 24,
                save_every_steps=(policy.memory or policy.storage).every_steps,
                storage_every_steps=policy.storage.every_steps,
                protocol=protocol_times(fleet.gpus, job.replica_gpus) if policy.fencing else None,
            )
        )
    return outcomes
