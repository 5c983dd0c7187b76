"""A replica group's options and environment, checked before anything is started."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from mithril_ckpt.errors import InvalidArgument, warn
from mithril_ckpt.options import flag, seconds
from mithril_ckpt.recovery import libnccl
from mithril_ckpt.recovery.rules.ballots import SLOW_FACTOR
from mithril_ckpt.recovery.rules.membership import GroupPolicy
from mithril_ckpt.recovery.store import parse_address
from mithril_ckpt.restore.in_place import checked_hyperparameters

_HOW = "Start the script with `mithril run`, or see docs/guides/replicas.md for a cluster."


@dataclass(frozen=True)
class GroupSettings:
    store: str
    policy: GroupPolicy
    wants: int | None
    rank: int
    spare_timeout_s: float
    stuck_after_s: float
    lease_s: float
    resume_from: int | str | None
    resuming: Mapping[str, Any]  # Options for the restore at a start.


def read_settings(
    on_fault: str,
    min_replicas: int | None,
    save_every: int,
    spare_timeout: float | timedelta,
    stuck_after: float | timedelta,
    lease: float | timedelta,
    resume_from: int | str | None,
    check_every: int | None,
    replace_slower_than: float | None,
    resuming: Mapping[str, Any],
) -> GroupSettings:
    if on_fault not in ("replace", "shrink"):
        raise InvalidArgument(f"on_fault is {on_fault!r}. Give 'replace' or 'shrink'.")
    if on_fault == "replace" and min_replicas is not None:
        raise InvalidArgument("min_replicas applies only to on_fault='shrink'; 'replace' keeps all replicas.")
    if type(save_every) is not int or save_every < 1:
        raise InvalidArgument(f"save_every is {save_every!r}. Give a number of steps, 1 or more.")
    if check_every is not None and (type(check_every) is not int or check_every < 1):
        raise InvalidArgument(f"check_every is {check_every!r}. Give a number of steps, 1 or more, or None.")
    if replace_slower_than is not None and not (
        type(replace_slower_than) in (int, float) and SLOW_FACTOR <= replace_slower_than < math.inf
    ):
        raise InvalidArgument(
            f"replace_slower_than is {replace_slower_than!r}. Give how many times as long as the others a "
            f"replica may take for a step, {SLOW_FACTOR} or more, or None."
        )
    if not (isinstance(resume_from, str | None) or (type(resume_from) is int and resume_from >= 0)):
        raise InvalidArgument(f"resume_from is {resume_from!r}. Give a step or a pin's name.")
    for name in ("healthy", "cast"):
        flag(resuming[name], name)
    checked_hyperparameters(resuming["hyperparameters"])
    durations = {"spare_timeout": spare_timeout, "stuck_after": stuck_after, "lease": lease}
    spare_s, stuck_s, lease_s = [seconds(value, name) for name, value in durations.items()]
    store, count, seat = map(_variable, ("MITHRIL_STORE", "MITHRIL_REPLICAS", "MITHRIL_REPLICA"))
    parse_address(store)
    if not count.isdecimal() or int(count) < 1:
        raise InvalidArgument(
            f"MITHRIL_REPLICAS is {count!r}. Set it to the number of replicas, without spares."
        )
    replicas = int(count)
    if seat != "spare" and not (seat.isdecimal() and int(seat) < replicas):
        raise InvalidArgument(f"MITHRIL_REPLICA is {seat!r}. Set it to 0..{replicas - 1}, or to 'spare'.")
    minimum = replicas if on_fault == "replace" else 1 if min_replicas is None else min_replicas
    if type(minimum) is not int or not 1 <= minimum <= replicas:
        raise InvalidArgument(f"min_replicas is {minimum!r}. With {replicas} replicas, give 1..{replicas}.")
    if not dist.is_initialized() and os.environ.get("WORLD_SIZE", "1") != "1":
        raise InvalidArgument(
            f"This replica has {os.environ['WORLD_SIZE']} ranks but no process group. "
            "Call torch.distributed.init_process_group() before creating the Checkpointer."
        )
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    policy = GroupPolicy(replicas, minimum, ranks, save_every, check_every, replace_slower_than)
    return GroupSettings(
        store,
        policy,
        None if seat == "spare" else int(seat),
        rank,
        spare_s,
        stuck_s,
        lease_s,
        resume_from,
        resuming,
    )


def check_nccl() -> None:
    if libnccl.library() is None:
        warn(
            "Found no NCCL library, so the replicas average their gradients through host memory with Gloo, "
            "which is slower. Put libnccl.so.2 on LD_LIBRARY_PATH."
        )
    elif os.environ.get("NCCL_COMM_BLOCKING") == "1":  # It overrides a communicator's own setting.
        warn("A replica that is lost may hang the others in NCCL. Start the job without NCCL_COMM_BLOCKING.")


def _variable(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise InvalidArgument(f"{name} is not set. {_HOW}")
    return value
