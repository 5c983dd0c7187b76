"""Read a step of a run without starting an agent, and without claiming the run."""

import os
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import torch.distributed as dist

from mithril_ckpt.errors import Damaged, InvalidArgument, StepNotFound
from mithril_ckpt.options import DEFAULT_TIMEOUT_S, Duration, wait_seconds
from mithril_ckpt.restore.in_place import Planner, in_place
from mithril_ckpt.restore.outside import outside_sources
from mithril_ckpt.restore.planning.plan import plan_load
from mithril_ckpt.restore.restorer import Restored, Restorer
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.snapshot.copier import Copier
from mithril_ckpt.state.place import Place
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.world.agreement import Agreement


def load(
    root: str | os.PathLike[str],
    step: int | str | None = None,
    keys: Sequence[str] | None = None,
    *,
    epoch: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    timeout: Duration = DEFAULT_TIMEOUT_S,
) -> dict[Any, Any]:
    """A step from `root` as nested dicts of whole CPU tensors, in this process alone.

    `step` is a number or a pin's name; by default the newest in the root. A step that the root lacks is read
    from the job's agents, if they are within reach. `keys` picks top-level keys.
    `timeout` is the longest wait for a service that throttles.

    >>> model.load_state_dict(mc.load("s3://bucket/run-7", keys=["model"])["model"])
    """
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable | None):
        raise InvalidArgument(f"keys must be a list of top-level keys, such as [{keys!r}]")
    source = Root.at(root, storage_options, timeout_s=wait_seconds(timeout, "timeout"))
    loaded: dict[Any, Any] = _read(
        source, Agreement.alone(), step, epoch, lambda saved, _: plan_load(saved, keys)
    )[1]
    return loaded


def load_into(
    state: MutableMapping[Any, Any],
    root: str | os.PathLike[str],
    step: int | str | None = None,
    strict: bool = True,
    *,
    epoch: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    timeout: Duration = DEFAULT_TIMEOUT_S,
    cast: bool = False,
) -> Restored:
    """Fill `state` in place from another run's `root`, resharding as needed. Every rank calls it.

    With `strict=False`, whatever does not match is left alone and listed in the result's `skipped`.
    `cast=True` converts floating-point tensors to the dtypes of the live ones.

    >>> mc.load_into({"model": model}, "s3://bucket/pretrained", strict=False).skipped
    """
    timeout_s = wait_seconds(timeout, "timeout")
    source, agreement = (
        Root.at(root, storage_options, timeout_s=timeout_s),
        Agreement.of(process_group, timeout_s),
    )
    planner = in_place(state, Place(agreement.ranks, agreement.rank), strict=strict, cast=cast)
    return _read(source, agreement, step, epoch, planner)[0]


def _read(
    root: Root, agreement: Agreement, step: object, epoch: object, planner: Planner
) -> tuple[Restored, Any]:
    """From the root, and only if that lacks the step from the agents within reach as well."""

    def read_from(sources: Sources) -> tuple[Restored, Any]:
        restorer = Restorer(sources, agreement, copier, step, epoch)
        _, restored = restorer.run(planner)
        if restored is None:
            raise StepNotFound(
                f"{root.where} holds no checkpoint, and nor does any agent within reach. Check the path. A "
                "job on other machines needs serve=True. Otherwise its steps reach the root at close() or "
                "with `mithril flush ROOT` there, which needs --local-dir once the agent has gone."
            )
        return restored, restorer.value

    with closing(Copier()) as copier:
        with suppress(StepNotFound):
            return read_from(Sources(root))
        return read_from(agreement.all_or_none(partial(outside_sources, root), "look for agents", Damaged))
