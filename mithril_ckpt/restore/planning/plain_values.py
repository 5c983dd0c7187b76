"""Plans the restore of values with no members. Generators, buffers and configs are filled in place."""

import io
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from mithril_ckpt.format.tree import PAYLOADS, tag_of
from mithril_ckpt.restore.planning.planned import AfterRead, Mode, resolve
from mithril_ckpt.restore.planning.planner import BasePlanner
from mithril_ckpt.restore.planning.saved_items import Item
from mithril_ckpt.restore.planning.tensors import CPU
from mithril_ckpt.state import omega_conf
from mithril_ckpt.state.plain_values import UNSAVED_SEED, decode_whole

GENERATOR_SETTERS: dict[type, Callable[[Any, Any], object]] = {
    torch.Generator: lambda live, saved: live.set_state(saved.get_state()),
    random.Random: lambda live, saved: live.setstate(saved.getstate()),
    np.random.RandomState: lambda live, saved: live.set_state(saved.get_state(legacy=False)),
    np.random.Generator: lambda live, saved: _set_bits(live.bit_generator, saved.bit_generator),
}


def plan_plain(planner: BasePlanner, live: Any, item: Item, mode: Mode) -> Any:
    node, path = item.node, item.path
    if not tag_of(node):
        return node
    if tag_of(node) in PAYLOADS and node[-1] is None:
        payload = planner.targets.make(item, planner.targets.entry(item, payload=True), CPU)
        value: Any = AfterRead(lambda: decode_whole([*node[:-1], payload.numpy()], path))
        same_class = node[0] == "bytes_io" and type(live) is io.BytesIO
    else:
        value = decode_whole(node, path, partial(planner.find_class, path, live))
        same_class = type(value) is type(live)
        if path in planner.mismatches:
            return live
    if same_class and (filler := _filler_of(live)) and planner.may_change(live, mode):

        def fill() -> Any:
            filler(live, resolve(value))
            return live

        return AfterRead(fill)
    if not same_class or type(live) not in GENERATOR_SETTERS or mode.hint:
        return value
    if (own := _algorithm_of(live)) != (saved := _algorithm_of(value)):
        return planner.mismatch(path, f"is a {own} generator, but a {saved} one was saved", live)
    planner.last.append(lambda: GENERATOR_SETTERS[type(live)](live, value))
    return live


def _filler_of(live: Any) -> Callable[[Any, Any], object] | None:
    """What makes a live buffer or config equal to a saved one of its class, in place."""
    if type(live) is io.BytesIO and not live.closed:
        return _fill_buffer
    return omega_conf.fill if omega_conf.is_config(live) and type(live).__name__ != "TupleConfig" else None


def _fill_buffer(live: io.BytesIO, saved: io.BytesIO) -> None:
    live.seek(0)
    live.truncate(live.write(saved.getvalue()))
    live.seek(saved.tell())


def _set_bits(live: Any, saved: Any) -> None:
    # From NumPy 2 on, this also sets what `spawn` draws from. Without saved seeds the live ones stay.
    seeds = live.seed_seq if np.array_equal(saved.seed_seq.entropy, UNSAVED_SEED) else saved.seed_seq
    live.__setstate__((saved.state, seeds) if isinstance(live.__getstate__(), tuple) else saved.state)


def _algorithm_of(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return generator.device.type
    if isinstance(generator, random.Random):
        return "MT19937"
    return type(getattr(generator, "bit_generator", None) or generator._bit_generator).__name__
