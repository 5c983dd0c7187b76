"""Whatever a restore or a load leaves out is named, and each cure that it offers works."""

import asyncio
import dataclasses
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn, optim

import mithril_ckpt as mc
from mithril_ckpt.state.classes import reachable
from mithril_ckpt.state.plain_values import decode_whole, encode_whole
from tests.support.commands import save_once
from tests.support.sameness import assert_same
from tests.support.saved_images import place_of, save, save_ranks

pytestmark = pytest.mark.filterwarnings("error::mithril_ckpt.CheckpointWarning")


def test_a_loose_load_that_loads_nothing_says_so(tmp_path):
    save_once(tmp_path, {"model": nn.Linear(2, 2)})
    with pytest.warns(mc.CheckpointWarning, match=r"loaded no tensor: .*'weight'\] is bfloat16, but float32"):
        restored = mc.load_into({"model": nn.Linear(2, 2).bfloat16()}, tmp_path, strict=False)
    assert restored.skipped == ["model['weight']", "model['bias']"]


@pytest.mark.parametrize(
    "change",
    [{"new": 1}, {"head": nn.Linear(2, 5)}, {"head": nn.Linear(2, 2).half()}, {"seen": torch.zeros(0)}],
    ids=["key", "shape", "dtype", "tensor"],
)
def test_each_cure_for_a_mismatch_works_even_if_the_step_is_only_in_memory(tmp_path, change):
    def built():
        return {"body": nn.Linear(2, 2), "head": nn.Linear(2, 2), "seen": torch.randn(3)}

    saved = built()
    with mc.Checkpointer(tmp_path, remote_every=100) as ckpt:
        ckpt.save(1, saved).wait("memory")
        with pytest.raises(
            mc.StateMismatch, match=r"Build the state as it was saved, or .* strict=False"
        ) as caught:
            ckpt.restore(built() | change)
        cured = [built(), built() | change]
        ckpt.restore(cured[0])
        with pytest.warns(mc.CheckpointWarning, match="strict=False left out"):
            assert ckpt.restore(cured[1], strict=False).skipped[0].startswith(*change)
        assert ("None in its place" in str(caught.value)) == ("seen" in change)
        if "seen" in change:
            cured.append(built() | {"seen": None})
            ckpt.restore(cured[2])
            assert_same(cured[2]["seen"], saved["seen"])
        for state in cured:
            assert_same(state["body"].state_dict(), saved["body"].state_dict())
        ckpt.save(2, cured[1]).wait("memory")
    with pytest.warns(mc.CheckpointWarning, match="strict=False left out"):
        assert mc.load_into(built() | {"newer": 1}, tmp_path, 2, strict=False).step == 2


def test_a_class_that_a_restart_would_not_find_is_named_at_the_first_save(tmp_path):
    record = dataclasses.make_dataclass("Record", ["loss"])
    known = dataclasses.make_dataclass("Known", ["loss"])
    with mc.Checkpointer(tmp_path) as ckpt:
        assert ckpt.restore({"best": None, "last": known(9.0)}) is None
        ckpt.save(
            1, {"best": known(1.0), "last": known(1.0), "noted": dataclasses.make_dataclass("Note", [])()}
        )
        with pytest.warns(mc.CheckpointWarning, match=r"state\['best'\].*add_safe_globals\(\[Record\]\)"):
            ckpt.save(2, {"best": record(0.5), "last": known(1.0)})
        ckpt.save(3, {"best": record(0.25), "last": known(1.0)})
        with torch.serialization.safe_globals([record]):
            state = {"best": None}
            ckpt.restore(state)
    assert state == {"best": record(0.25)}


def private_states(world):
    return [{"data": mc.PerRank(rank), "step": 7, "seen": rank} for rank in range(world)]


def test_a_resize_names_the_private_values_that_it_drops_or_lacks():
    images = save_ranks(private_states(4))
    for rank, world, message, want in [
        (1, 2, r"4 ranks saved state\['data'\], and there are now 2", 1),
        (5, 6, r"rank 5 saved no state\['data'\], and keeps", None),
    ]:
        state = {"data": mc.PerRank(None), "step": 0}
        with pytest.warns(mc.CheckpointWarning, match=message):
            images.restore(state, place_of(rank, world))
        assert state == {"data": mc.PerRank(want), "step": 7}
    images.restore(state, place_of(3, 4))
    images.restore(state, place_of(3, 6))


def test_a_load_names_the_values_of_other_ranks():
    images = save_ranks(private_states(2))
    with pytest.warns(mc.CheckpointWarning, match=r"own as state\['data'\], state\['seen'\]\. .* keys="):
        assert images.load() == {"data": 0, "step": 7, "seen": 0}
    assert images.load(["step"]) == {"step": 7}


def test_one_value_that_becomes_every_ranks_private_one_is_named():
    images, state = save({"data": 3, "step": 7}), {"data": mc.PerRank(0), "step": 0}
    images.restore({"step": 0}, place_of(1, 2))
    with pytest.warns(mc.CheckpointWarning, match=r"state\['data'\] is private .* all 2 ranks got it"):
        images.restore(state, place_of(1, 2))
    assert state["data"].value == 3


def test_scheduled_groups_in_another_order_are_named():
    def make(order):
        model = nn.Linear(1, 1)
        groups = [{"params": [model.weight], "lr": 1.0}, {"params": [model.bias], "lr": 2.0}][::order]
        optimizer = optim.SGD(groups)
        return {"model": model, "optim": optimizer, "sched": optim.lr_scheduler.StepLR(optimizer, 2)}

    images = save(make(1))
    with pytest.warns(mc.CheckpointWarning, match="a scheduler goes by position"):
        images.restore(make(-1))
    images.restore(make(1))


def test_the_numbers_that_a_tensor_subclass_keeps_beside_its_values_are_named():
    tensor = torch.ones(2).as_subclass(type("Scaled", (torch.Tensor,), {}))
    tensor.scale = 0.5
    with pytest.warns(mc.CheckpointWarning, match=r"without its attributes \['scale'\]"):
        save({"t": tensor})


def test_a_numpy_generator_does_not_spawn_the_same_streams_again():
    saved, live = np.random.default_rng([1, 2]), np.random.default_rng(3)
    saved.spawn(2)
    images, want = save({"g": saved}), saved.spawn(1)[0].random()
    images.restore({"g": live})
    assert [one.spawn(1)[0].random() for one in (live, images.load()["g"])] == [want] * 2


def test_an_optimizer_that_uses_one_of_our_keys_is_refused_until_it_is_renamed():
    optimizer, key = optim.SGD(nn.Linear(1, 1).parameters()), ["other_state"]
    optimizer.register_state_dict_post_hook(lambda _, state: state | {key[0]: 1})
    with pytest.raises(mc.UnsupportedState, match="'other_state', which is ours; rename it"):
        save({"o": optimizer})
    key[0] = "extra"
    assert save({"o": optimizer}).load()["o"]["extra"] == 1


def test_generators_with_one_stream_are_equal_whatever_their_seeds():
    def jumped(jumps=1):
        return np.random.Generator(np.random.PCG64(0).jumped(jumps))

    live = jumped(2)
    save_ranks([{"g": jumped()} for _ in range(2)]).restore({"g": live})
    assert live.random() == jumped().random()
    states = [{"g": mc.Replicated(np.random.default_rng(7))} for _ in range(2)]
    states[0]["g"].value.spawn(1)
    assert save_ranks(states).balanced
    one, other = (decode_whole(encode_whole(jumped(n))[:2], ()) for n in (1, 2))  # Without their seeds.
    assert one.spawn(1)[0].random() != other.spawn(1)[0].random()


def test_a_field_that_was_still_its_classs_default_is_rolled_back():
    kind = dataclasses.make_dataclass("Patience", [("bad", int, dataclasses.field(default=0, init=False))])
    live = kind()
    images, live.bad = save({"p": live}), 7
    images.restore({"p": live})
    assert live.bad == 0


def test_the_search_for_classes_passes_over_what_it_cannot_look_into():
    with closing(asyncio.new_event_loop()) as loop:
        kind = dataclasses.make_dataclass("Record", [])
        assert kind in reachable([loop.create_future(), [kind()]])
