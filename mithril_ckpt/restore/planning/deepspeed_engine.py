"""Plans the restore of a DeepSpeed engine: its weights from its own key, and all else from `key_of_rest`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from mithril_ckpt.format.tree import Path, show, tag_of
from mithril_ckpt.restore.planning.flat_optimizer import plan_flat_optimizer
from mithril_ckpt.restore.planning.modules import plan_modules, unwrapped
from mithril_ckpt.restore.planning.optimizers import plan_optimizers
from mithril_ckpt.restore.planning.planned import ABSENT, HINT, AfterRead, Mode, resolve
from mithril_ckpt.restore.planning.planner import MISSING, BasePlanner
from mithril_ckpt.restore.planning.saved_items import Item
from mithril_ckpt.state import deepspeed_engine as engines
from mithril_ckpt.state.deepspeed_engine import COUNTERS, SCALE, EngineParts, WeightsOnly
from mithril_ckpt.state.markers import undeclared

_Load = Callable[[], object]


def plan_engine(planner: BasePlanner, live: Any, item: Item) -> AfterRead:
    engine = live.engine if isinstance(live, WeightsOnly) else undeclared(live)
    if feature := engines.unsupported(engine):
        if isinstance(live, WeightsOnly) or engines.lacks_whole_weights(engine):
            raise engines.refusal(item.path, feature)
        return plan_modules(planner, live, [engine], item)
    parts, mapping = EngineParts.of(engine), unwrapped(planner, item, live)
    if mapping is None:
        return AfterRead(lambda: live)
    # An engine that was saved as a mere module has "module." before each key.
    saved, names = planner.items.members(mapping), parts.names.values()
    is_bare = any(name in saved for name in names) or not any(f"module.{name}" in saved for name in names)
    module = engine.module if is_bare else engine
    weights = plan_modules(planner, module, [module], item, parts.partitions)
    loads: list[_Load] = []
    if parts.real is not None and not isinstance(live, WeightsOnly):
        # After the other keys, which may hold its optimizer or its scheduler.
        planner.waiting.append(lambda: loads.extend(_plan_rest(planner, engine, item.path)))

    def load() -> Any:
        if parts.partitions:
            _drop_gathered(engine)
        resolve(weights)
        for one in loads:
            one()
        _refresh_masters(planner, parts)
        return live

    return AfterRead(load)


def _plan_rest(planner: BasePlanner, engine: Any, path: Path) -> list[_Load]:
    parts, key = EngineParts.of(engine), engines.key_of_rest(path)
    rest = planner.items.top(key)
    mapping = rest and unwrapped(planner, rest, engine)
    saved = planner.items.members(mapping) if mapping else {}
    loads: list[_Load] = []
    if "optimizer" in saved:
        loads += _plan_optimizer(planner, engine, path, saved["optimizer"])
    elif id(parts.real) not in planner.loaded:
        planner.warnings.append(
            f"{show(path)} got weights, and its master weights were set to them. Its optimizer stays as it "
            f"is, since the step has none under {key!r}. If that is meant, give the engine as "
            "integrations.deepspeed.WeightsOnly(engine)."
        )
    if not saved:
        return loads
    if engines.is_accumulating(engine):
        planner.warnings.append(
            f"{show(path)} was in the middle of an accumulation. The gradients that it has from before the "
            "restore will go into its next step."
        )
    live = engines.helpers_of(engine)
    if "other_weights" in saved:
        unsaved = planner.items.members(saved["other_weights"])
        live["other_weights"] = parts.weights([p for p in parts.copied if parts.names[id(p)] in unsaved])
    for name, one in live.items():
        if name in saved and id(one) not in planner.loaded:
            loads.append(partial(resolve, planner.plan(one, saved[name], Mode())))
        elif name not in saved and name != "grad_scaler":  # That comes and goes with the dtype.
            planner.mismatch((key, name), MISSING, None)
    if "numbers" in saved:
        numbers = planner.plan(ABSENT, saved["numbers"], HINT)
        loads.append(lambda: _set_numbers(planner, engine, path, resolve(numbers)))
    if planner.hyperparameters and planner.hyperparameters.is_live:
        planner.last.append(partial(_follow_own_schedule, engine.lr_scheduler))
    return loads


def _plan_optimizer(planner: BasePlanner, engine: Any, path: Path, item: Item) -> list[_Load]:
    parts = EngineParts.of(engine)
    if parts.flat:
        # `safe_get_full_optimizer_state` and the like look at views of the state.
        relink = getattr(engine.optimizer, "_relink_hp_params_optimizer_state", lambda: None)
        return [plan_flat_optimizer(planner, parts.flat, item), relink]
    planner.parameter_names.append((path, {id(master): parts.names[id(p)] for p, master in parts.masters}))
    if tag_of(item.node) == "object":
        return [partial(resolve, planner.plan(parts.real, item, Mode()))]
    return [partial(resolve, plan_optimizers(planner, parts.real, [parts.real], item))]


def _set_numbers(planner: BasePlanner, engine: Any, path: Path, numbers: dict[str, Any]) -> None:
    for name in COUNTERS:
        setattr(engine, name, numbers[name])
    # The engine steps when `micro_steps` comes to a multiple of this, which a resize often changes.
    if (passes := engine.gradient_accumulation_steps()) != numbers["gradient_accumulation_steps"]:
        engine.micro_steps = engine.global_steps * passes
    if scaler := EngineParts.of(engine).loss_scaler():
        for name in numbers.keys() & SCALE:
            setattr(scaler, name, numbers[name])
    if numbers.get("lost_gradients"):
        planner.warnings.append(
            f"{show(path)} was saved in the middle of an accumulation, so its next step lacks the gradients "
            "of the passes before that save"
        )


def _follow_own_schedule(scheduler: Any) -> None:
    """DeepSpeed's schedulers save only their position, and take the rates from the configuration."""
    if type(scheduler).__module__.startswith("deepspeed.") and scheduler.last_batch_iteration >= 0:
        scheduler.step(scheduler.last_batch_iteration)


def _drop_gathered(engine: Any) -> None:
    """ZeRO-3's whole copies are of the old weights. The next forward pass gathers what it needs."""
    engine.empty_partition_cache()
    for parameter in engine.module.parameters():
        parameter.ds_secondary_tensor = None


@torch.no_grad()
def _refresh_masters(planner: BasePlanner, parts: EngineParts) -> None:
    """Sets those that were not read to their weights, or the next step would undo the restore.

    One that rounds to its weight stays, since an earlier call may have restored it.
    """
    pairs, targets = list(parts.masters), planner.targets
    for row in parts.flat.rows if parts.flat else ():
        is_read = row.is_weights or (id(parts.real) in planner.loaded and targets.fills(row.master))
        for one in () if is_read else row.stretches:
            master, whole = row.master[one.span], one.parameter
            weights = whole.ds_tensor if parts.partitions else whole.view(-1)[one.start :]
            size = max(0, min(len(master), one.shape.numel() - one.start))
            pairs.append((weights[:size], master[:size]))
    for weights, master in pairs:
        if not targets.fills(master) and not torch.equal(master.to(weights), weights):
            master.copy_(weights)
