"""Checks a Checkpointer's options, and turns them into schedules and agent settings."""

import math
import numbers
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.format.metrics import Best
from mithril_ckpt.format.parity import MAX_NODES
from mithril_ckpt.format.pieces import MAX_STEP
from mithril_ckpt.storage.locations import canonical, local_folder, portable_options
from mithril_ckpt.storage.retry import LONGEST_WAIT_S
from mithril_ckpt.wire.messages import MAX_SLOTS, AgentSettings, TierName

DEFAULT_TIMEOUT_S = 600.0
# About 127 years. Locks and sockets count nanoseconds in 63 bits, which is 292 years.
_FOR_EVER_S = 4e9
Duration = float | timedelta
Schedule = int | timedelta


def count(value: object, name: str, least: int, most: int = MAX_STEP) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        bounds = f"{least} or more" if most == MAX_STEP else f"from {least} to {most}"
        raise InvalidArgument(f"{name} must be an int, {bounds}, not {value!r}")
    return int(value)


def flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise InvalidArgument(f"{name} must be True or False, not {value!r}")
    return value


def seconds(value: object, name: str, *, zero: bool = False) -> float:
    """A duration, or a time since 1970. One beyond `_FOR_EVER_S`, such as `timedelta.max`, becomes that."""
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 <= number < math.inf:
        raise InvalidArgument(f"{name} must be a finite number of seconds or a timedelta, not {value!r}")
    if not number and not zero:
        raise InvalidArgument(f"{name} must be more than zero")
    return float(min(number, _FOR_EVER_S))


def wait_seconds(value: object, name: str) -> float:
    """Like `seconds`, for a limit that is handed to a socket or to `poll`."""
    return min(seconds(value, name), LONGEST_WAIT_S)


def _schedule(value: object, name: str) -> tuple[int | None, float | None]:
    """Steps or seconds. A float could mean either, so it is refused."""
    if isinstance(value, timedelta):
        return None, seconds(value, name)
    if isinstance(value, float):
        raise InvalidArgument(f"{name} must be an int (steps) or a timedelta (time), not {value!r}")
    return count(value, name, 1), None


@dataclass(frozen=True)
class Options:
    """What a Checkpointer was given, checked. It never changes, so any thread may read it."""

    url: str
    settings: AgentSettings
    every: Mapping[TierName, int]  # The tiers that are scheduled by step.
    slots: int
    overlap: bool
    timeout_s: float
    max_outage_s: float | None
    log_interval_s: float  # How often the event log is written; 0 for never.
    keep_best: Best | None = None
    serve: bool = False

    @classmethod
    def checked(cls, root: "str | os.PathLike[str]", **given: Any) -> "Options":
        url = canonical(root)
        local_dir = _local_dir(given["local_dir"], url)
        local_steps, local_s = _schedule(given["local_every"], "local_every")
        remote_steps, remote_s = _schedule(given["remote_every"], "remote_every")
        if local_dir is None and local_steps != 1:
            raise InvalidArgument("local_every is set, but there is no local tier. Give local_dir as well.")
        keep = None if given["keep"] is None else count(given["keep"], "keep", 1)
        keep_every = None if given["keep_every"] is None else count(given["keep_every"], "keep_every", 1)
        if keep_every and (remote_steps is None or keep_every % remote_steps):
            raise InvalidArgument(
                f"keep_every={keep_every} names steps that remote_every={given['remote_every']} may never "
                "store. Make remote_every an int that divides keep_every."
            )
        keep_local = None if given["keep_local"] is None else count(given["keep_local"], "keep_local", 1)
        if keep_local and local_dir is None:
            raise InvalidArgument("keep_local is set, but there is no local tier. Give local_dir as well.")
        if not isinstance(best := given["keep_best"], Best | None):
            raise InvalidArgument(
                f"keep_best must be like mc.Best('val_loss', mode='min', count=2), not {best!r}"
            )
        slots = count(given["slots"], "slots", 1, MAX_SLOTS)
        if slots < 3 and (local_s or remote_s):
            raise InvalidArgument("a timed schedule needs slots=3 or more, or it would stall training")
        rate = given["peer_bytes_per_s"]
        if rate is not None and (isinstance(rate, bool) or not isinstance(rate, int | float) or not rate > 0):
            raise InvalidArgument(f"peer_bytes_per_s must be a number above zero or None, not {rate!r}")
        peers = count(given["peers"], "peers", 0)
        settings = AgentSettings(
            portable_options(url, given["storage_options"]),
            local_dir,
            keep,
            keep_every,
            peers,
            rate and float(min(rate, sys.float_info.max)),
            local_s,
            remote_s,
            _parity_group(given["parity_group"], peers),
            slots == 1,
            keep_local,
        )
        every: dict[TierName, int | None] = {
            "local": local_steps if local_dir else None,
            "remote": remote_steps,
        }
        outage = given["max_outage"]
        return cls(
            url,
            settings,
            {tier: steps for tier, steps in every.items() if steps},
            slots,
            flag(given["overlap"], "overlap"),
            wait_seconds(given["timeout"], "timeout"),
            None if outage is None else seconds(outage, "max_outage", zero=True),
            log_interval_s(),
            best,
            flag(given["serve"], "serve"),
        )

    @property
    def durable(self) -> frozenset[TierName]:
        return frozenset(("local", "remote") if self.settings.local_dir else ("remote",))

    @property
    def timed(self) -> frozenset[TierName]:
        return self.durable.difference(self.every)

    @property
    def bound_late(self) -> frozenset[TierName]:
        """The tiers for which a rank knows only once a step is complete in memory whether it goes there."""
        return self.timed.union(["remote"] if self.keep_best else [])

    def bound(self, step: int, *, durable: bool) -> frozenset[TierName]:
        """The durable tiers that a step goes to whatever the time. With one slot, always the first."""
        first: TierName = "local" if self.settings.local_dir else "remote"
        return self.scheduled(step, durable=durable) | frozenset([first] * self.settings.one_slot)

    def scheduled(self, step: int, *, durable: bool) -> frozenset[TierName]:
        """Of those, the ones where it counts towards `keep`."""
        return (
            self.durable if durable else frozenset(t for t, steps in self.every.items() if step % steps == 0)
        )

    def unknown_to_dated_agents(self) -> list[str]:
        """Those that were given, and that an agent of an earlier release would ignore."""
        settings = self.settings
        given = {
            "slots=1": settings.one_slot,
            "parity_group": settings.parity_group,
            "keep_local": settings.keep_local,
            "keep_best": self.keep_best,
            "serve=True": self.serve,
        }
        return [name for name, value in given.items() if value]

    def shared(self) -> dict[str, str]:
        """What all ranks must agree on."""
        settings = self.settings
        return {
            "root": self.url,
            "local_dir": "set" if settings.local_dir else "unset",
            "local_every": str(self.every.get("local") or f"{settings.local_interval_s} s"),
            "remote_every": str(self.every.get("remote") or f"{settings.remote_interval_s} s"),
            **{
                name: str(getattr(settings, name))
                for name in ("keep", "keep_every", "keep_local", "peers", "parity_group")
            },
            "slots": "1" if settings.one_slot else "more than 1",
            "keep_best": str(self.keep_best),
            "serve": str(self.serve),
        }


def log_interval_s() -> float:
    text = os.environ.get("MITHRIL_LOG_INTERVAL") or "30"
    with suppress(ValueError):
        if float(text) == 0 or 0.01 <= float(text) <= 86_400:
            return float(text)
    raise InvalidArgument(
        f"MITHRIL_LOG_INTERVAL must be from 0.01 to 86400 seconds, or 0 for no log, not {text!r}"
    )


def _parity_group(given: object, peers: int) -> int | None:
    if given is None:
        return None
    size = count(given, "parity_group", 2, MAX_NODES // 2 + 1)  # A group may be nearly twice its size.
    if not 0 < peers < size:
        raise InvalidArgument(
            f"parity_group={size} needs peers from 1 to {size - 1}, the nodes that a group may lose, "
            f"not {peers}"
        )
    return size


def _local_dir(given: object, url: str) -> str | None:
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise InvalidArgument(f"local_dir must be a folder's path or None, not {given!r}")
    folder = local_folder(given, "local_dir")
    if f"{folder}/".startswith(f"{url}/"):
        raise InvalidArgument(f"local_dir {folder} is inside the root {url}. Give each tier its own folder.")
    return folder
