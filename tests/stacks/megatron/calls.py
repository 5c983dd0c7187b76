"""What the tests have their ranks do. `me` lasts between the calls to one rank."""

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace

import mithril_ckpt as mc
from mithril_ckpt.integrations import megatron
from tests.stacks.megatron import stand_ins
from tests.stacks.megatron.gpt import Gpt
from tests.support.sameness import assert_same


def build(me, setup):
    if not torch.cuda.is_available():
        stand_ins.install()
    me.gpt = Gpt(setup)


def open_run(me, root, **options):
    close(me)
    me.ckpt = mc.Checkpointer(root, **options)


def close(me):
    if ckpt := vars(me).pop("ckpt", None):
        ckpt.close()


def train(me, steps, *, saving=False):
    """The losses. It returns once the last save is in memory."""
    losses = []
    for _ in range(steps):
        losses.append(me.gpt.train())
        if saving:
            handle = save(me)
    if saving:
        handle.wait("memory")
    return losses


def save(me):
    gpt = me.gpt
    state = gpt.sharded_state_dict()
    return megatron.save(
        me.ckpt, gpt.iteration, state, optimizer=gpt.optimizer, content_metadata=gpt.metadata
    )


def resume(me, **options):
    loaded = megatron.load(me.ckpt, me.gpt.sharded_state_dict(is_loading=True, **options))
    me.gpt.load_state_dict(loaded)
    return loaded.restored


def tensors(me):
    """As arrays of bytes, since a tensor would not outlive its rank."""
    return [tensor.view(torch.uint8).numpy() for tensor in me.gpt.tensors()]


def save_both_ways(me, folder):
    dist_checkpointing.save(me.gpt.sharded_state_dict(), folder, content_metadata=me.gpt.metadata)
    save(me).wait("memory")
    close(me)


def in_order(value):
    """A copy in which the order of keys is no difference."""
    if isinstance(value, dict):
        return {key: in_order(value[key]) for key in sorted(value, key=repr)}
    if isinstance(value, list):
        return list(map(in_order, value))
    return value.detach().clone() if torch.is_tensor(value) else value


def without_gaps(value):
    """Megatron's own save stores whatever `torch.empty` left between the optimizer's parameters."""
    if isinstance(value, dict):
        return (
            {key: without_gaps(member) for key, member in value.items()}
            if value.get("padding") is not True
            else {}
        )
    return list(map(without_gaps, value)) if isinstance(value, list) else value


def load_both_ways(me, setup, folder, **options):
    """Compares what the two loads return, and then what a step of training makes of it."""
    results = []
    for load in (
        lambda state: dist_checkpointing.load(state, folder),
        lambda state: megatron.load(me.ckpt, state),
    ):
        build(me, setup)
        state = me.gpt.sharded_state_dict(is_loading=True, **options)
        ids = dict_list_map_outplace(id, state)
        loaded = load(state)
        assert dict_list_map_outplace(id, state) == ids
        returned = without_gaps(in_order(loaded))
        me.gpt.load_state_dict(loaded)
        results.append((returned, me.gpt.tensors(), me.gpt.train(), me.gpt.tensors()))
    assert_same(*results)
    return me.gpt.iteration
