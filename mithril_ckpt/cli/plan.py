"""`mithril plan`: compare ways of recovering on a modelled fleet."""

import re
from dataclasses import asdict, fields
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table

from mithril_ckpt.admin.wording import duration
from mithril_ckpt.cli.arguments import JsonOption
from mithril_ckpt.cli.output import print_json
from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.fleet.planning import Fleet, Job, Outcome, check_numbers, compare
from mithril_ckpt.fleet.protocol_costs import MOST_RANKS_MEASURED

_GPU_HOURS_BETWEEN = 47_000.0
_REPLICA_GPUS = 1024
_HEADINGS = {
    "storage": "Rollback from storage",
    "memory": "Restart from memory",
    "fencing": "Replica fencing",
}


def _option(panel: str, text: str) -> Any:
    return typer.Option(help=text, rich_help_panel=panel)


def plan(
    gpus: Annotated[int, _option("Fleet", "GPUs that train.")] = 16_384,
    node_gpus: Annotated[int, _option("Fleet", "GPUs that one fault takes out.")] = Fleet.node_gpus,
    spare_gpus: Annotated[int, _option("Fleet", "Idle GPUs that replace failed nodes.")] = Fleet.spare_gpus,
    repair_s: Annotated[float, _option("Fleet", "Time to repair a node.")] = Fleet.repair_s,
    host_gb_s: Annotated[float, _option("Fleet", "GPU to host memory, per GPU.")] = Fleet.host_gb_s,
    network_gb_s: Annotated[float, _option("Fleet", "Node to node, per GPU.")] = Fleet.network_gb_s,
    storage_gb_s: Annotated[float, _option("Fleet", "To or from storage, in all.")] = Fleet.storage_gb_s,
    gpu_hours_between: Annotated[
        float | None,
        _option("Faults", f"GPU-hours between interruptions; {_GPU_HOURS_BETWEEN:,.0f} if unset."),
    ] = None,
    interruptions: Annotated[float | None, _option("Faults", "Or: how many there are in --days.")] = None,
    mtbi_s: Annotated[float | None, _option("Faults", "Or: the job's mean time between them.")] = None,
    wide_share: Annotated[float, _option("Faults", "Share that only storage survives.")] = Fleet.wide_share,
    state_gb: Annotated[float, _option("Job", "One copy of the model and optimizer.")] = Job.state_gb,
    step_s: Annotated[float, _option("Job", "Time of a training step.")] = Job.step_s,
    save_overhead_s: Annotated[float, _option("Job", "A save's stall, less its copy.")] = Job.save_overhead_s,
    detect_s: Annotated[float, _option("Job", "Time to notice a fault.")] = Job.detect_s,
    restart_s: Annotated[float, _option("Job", "Time to start the processes again.")] = Job.restart_s,
    fence_s: Annotated[float, _option("Job", "Time for the survivors to regroup.")] = Job.fence_s,
    replica_gpus: Annotated[
        int | None, _option("Job", f"GPUs in a replica; if unset, {_REPLICA_GPUS} or half of the job.")
    ] = None,
    spares: Annotated[int, _option("Job", "Started replicas that wait to take over.")] = Job.spares,
    blocking_storage: Annotated[bool, _option("Job", "Rollback's saves wait for the upload.")] = False,
    days: Annotated[float, typer.Option(help="Length of the run.")] = 54.0,
    seed: Annotated[int, typer.Option(help="The same seed gives the same faults.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Model a fleet's goodput under three ways of recovering, and suggest save intervals."""
    if replica_gpus is None:
        replica_gpus = max(1, min(_REPLICA_GPUS, gpus // 2))
    # Each field of the model has an option of the same name.
    try:
        mtbi_s = _mtbi_s(gpus, days, gpu_hours_between, interruptions, mtbi_s)
        given = locals()
        fleet = Fleet(**{field.name: given[field.name] for field in fields(Fleet)})
        job = Job(**{field.name: given[field.name] for field in fields(Job)})
        outcomes = compare(fleet, job, days, seed)
    except InvalidArgument as error:
        message = re.sub(r"^\w+(?= is )", lambda name: "--" + name[0].replace("_", "-"), str(error))
        raise typer.BadParameter(message) from None
    if as_json:
        inputs = {"fleet": asdict(fleet), "job": asdict(job), "days": days, "seed": seed}
        print_json(inputs | {"outcomes": [asdict(outcome) for outcome in outcomes]})
    else:
        _print_table(fleet, job, days, outcomes)


def _mtbi_s(
    gpus: int, days: float, gpu_hours_between: float | None, interruptions: float | None, mtbi_s: float | None
) -> float:
    rates = {"gpu_hours_between": gpu_hours_between, "interruptions": interruptions, "mtbi_s": mtbi_s}
    given = {name: value for name, value in rates.items() if value is not None}
    if len(given) > 1:
        raise InvalidArgument("Give only one of --gpu-hours-between, --interruptions and --mtbi-s.")
    check_numbers({"gpus": gpus, "days": days} | given)
    if interruptions:
        return days * 86_400 / interruptions
    return mtbi_s or (gpu_hours_between or _GPU_HOURS_BETWEEN) * 3600 / gpus


def _duration(seconds: float) -> str:
    """A short one is shown much as it was typed: "5 s" rather than "5.0 s"."""
    return duration(seconds) if seconds >= 120 else f"{seconds:.3g} s"


def _print_table(fleet: Fleet, job: Job, days: float, outcomes: list[Outcome]) -> None:
    def cells(outcome: Outcome) -> dict[str, str]:
        shares, lost, protocol = outcome.shares, outcome.gpu_hours_lost, outcome.protocol
        save, store = outcome.save_every_steps, outcome.storage_every_steps
        return {
            "Goodput": f"[bold]{shares.goodput:.1%}",
            "  counting spare GPUs": f"{outcome.goodput_with_spares:.1%}",
            "GPU-hours lost": f"[bold]{lost:,.{0 if lost >= 100 else 2}f}",
            "  to stalls": f"{shares.stalls:.1%}",
            "  to replayed steps": f"{shares.replay:.1%}",
            "  to recovery": f"{shares.recovery:.1%}",
            "  to absent replicas": f"{shares.absent_replicas:.1%}",
            "Protocol, per step": _duration(protocol.step_s) if protocol else "",
            "  per recovery": _duration(protocol.recovery_s) if protocol else "",
            "Save every (steps)": f"{save:,} ({_duration(save * job.step_s)})",
            "remote_every": f"{store:,} ({_duration(store * job.step_s)})",
        }

    table = Table(
        Column(no_wrap=True),
        *(Column(_HEADINGS[outcome.strategy], justify="right") for outcome in outcomes),
        title=f"{fleet.gpus:,} GPUs for {days:g} days, interrupted every {_duration(fleet.mtbi_s)}",
        caption="A model, not a measurement. --help lists its assumptions. The protocol's times are carried "
        f"from jobs of up to {MOST_RANKS_MEASURED:,} ranks.",
    )
    columns = [cells(outcome) for outcome in outcomes]
    for label in columns[0]:
        if any(row := [column[label] for column in columns]):
            table.add_row(label, *row)
    Console().print(table)
