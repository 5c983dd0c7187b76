"""Whose value each rank gets, at the same world size and at another."""

import warnings

import pytest
import torch
from torch import nn

from mithril_ckpt.errors import CheckpointWarning, StateMismatch
from mithril_ckpt.state.capture import Capturer
from mithril_ckpt.state.markers import RNG, Merged, PerRank, Replicated
from mithril_ckpt.state.place import Place
from tests.support.sameness import assert_same
from tests.support.saved_images import Images, piece, place_of, save_ranks


def test_each_rank_gets_its_own_value_of_one_key_from_its_own_manifest():
    images = save_ranks([{"n": rank, "t": torch.full((rank + 1,), rank)} for rank in range(3)])
    for rank in range(3):
        state = {"n": None, "t": None}
        images.restore(state, place_of(rank, 3))
        assert_same(state, {"n": rank, "t": torch.full((rank + 1,), rank)})
        assert images.fetched == [rank]
    assert images.load()["n"] == 0


def test_equal_unmarked_values_restore_at_any_size_from_one_manifest():
    want = {"n": {1, "a"}, "t": torch.arange(5), "big": bytes(range(256)) * 999}
    images = save_ranks([want | {"own": PerRank(rank)} for rank in range(4)])
    state = dict.fromkeys(want)
    images.restore(state, place_of(6, 7))
    assert_same(state, want)
    assert images.fetched == [0]


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: rank,
        lambda rank: None if rank else [],
        lambda rank: [0] * rank,
        lambda rank: {rank: 0},
        lambda rank: torch.tensor(rank),
        lambda rank: torch.zeros(rank),
        lambda rank: bytes([rank]) * 100_000,
    ],
)
def test_differing_unmarked_values_raise_on_a_resize_by_name(make):
    images = save_ranks([{"a": {"same": 1, "b": make(rank)}, "fine": 2} for rank in (0, 0, 1)])
    with pytest.raises(StateMismatch, match=r"state\['a'\]\['b'\] differed between ranks 0 and 2.*PerRank"):
        images.restore({"a": None})
    state = {"a": {"b": "mine"}, "fine": None}
    assert images.restore(state, strict=False) == ["a['b']"]
    assert state == {"a": {"same": 1, "b": "mine"}, "fine": 2}
    assert images.restore({"fine": None}) == []


def test_the_order_of_a_dict_is_no_difference():
    one = {"a": torch.arange(100), "b": torch.ones(50), "c": 1}
    images = save_ranks([{"u": d, "r": Replicated(d)} for d in (one, dict(reversed(one.items())))])
    state = {"u": None, "r": None}
    images.restore(state)
    assert_same([state["u"], state["r"].value], [one, one])


def test_new_ranks_keep_their_private_values():
    images = save_ranks([{"a": [PerRank(torch.tensor(rank))], "rng": RNG()} for rank in range(2)])
    for rank, want, skipped in [(0, 0, []), (1, 1, []), (2, -1, ["a[0]", "rng"])]:
        marker = PerRank(torch.tensor(-1))
        state = {"a": [marker], "rng": RNG()}
        assert images.restore(state, place_of(rank, 3)) == skipped
        assert state["a"][0] is marker and marker.value == want


def test_a_stand_in_leaves_private_values_alone():
    images, state = (
        save_ranks([{"p": PerRank(1), "u": 2, "rng": RNG()}]),
        {"p": PerRank(0), "u": 0, "rng": RNG()},
    )
    torch.rand(1)
    before = torch.get_rng_state()
    assert images.restore(state, stand_in=True) == ["p", "rng"]
    assert (state["p"].value, state["u"]) == (0, 2) and torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("world", [2, 3, 7, 150])
def test_replicated_values_are_stored_once_and_split_evenly(world):
    want = [
        torch.randn(1, 2000, 2),
        torch.tensor(3),
        torch.zeros(0),
        torch.randn(5),
        bytes(range(256)) * 256,
        "x",
    ]
    images = save_ranks([{"r": Replicated(want)}] * world)
    stored = [size for size in map(images.stored_bytes, range(world)) if size]
    assert sum(stored) == 16_000 + 8 + 20 + 65_536
    assert len(stored) == min(world, 128) and max(stored) - min(stored) <= 16
    for place in (place_of(1, world), Place()):
        state = {"r": Replicated(None)}
        images.restore(state, place)
        assert_same(state["r"].value, want)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (Replicated(1), Replicated(2)),
        (Replicated(1), 1),
        (Replicated([torch.ones(4)]), Replicated([torch.ones(4), torch.ones(4)])),
        (Replicated(torch.ones(4)), Replicated(torch.ones(2, 2))),
        (Replicated(torch.ones(4)), Replicated(torch.ones(4).int())),
        (Replicated(torch.ones(0)), torch.ones(0)),
    ],
)
def test_holders_that_disagree_do_not_balance(one, other):
    assert not Images(
        [piece({"r": value}, place_of(rank, 2)) for rank, value in enumerate((one, other))]
    ).balanced


def test_keys_of_only_some_ranks_are_found():
    images = save_ranks([{"first": 1}, {"last": torch.ones(1)}])
    assert_same(images.load(), {"first": 1, "last": torch.ones(1)})
    assert [tensor.path for tensor in images.saved().tensors()] == [("last",)]


def test_merged_stages_pool_their_keys_but_must_agree_on_those_they_share():
    layers = {name: nn.Linear(2, 2) for name in "abc"}
    whole = nn.ModuleDict({name: nn.Linear(2, 2) for name in "abc"})
    stages = [nn.ModuleDict({name: layers[name] for name in names}) for names in ("ab", "bc")]
    images = save_ranks([{"m": Merged([stage])} for stage in stages])
    images.restore({"m": whole})
    assert_same(whole.state_dict(), nn.ModuleDict(layers).state_dict())
    with warnings.catch_warnings(action="error"):
        images.load()
    stages[1]["b"] = nn.Linear(2, 2)
    images = save_ranks([{"m": Merged([stage])} for stage in stages])
    with pytest.raises(StateMismatch, match=r"'b.weight'\] differed between ranks"):
        images.restore({"m": whole})
    with pytest.warns(CheckpointWarning, match=r"different values as state\['m'\]\['b.weight'\].* 1 more"):
        assert_same(images.load()["m"]["b.weight"], layers["b"].weight.detach())


def test_joined_replicas_share_parameters_and_optimizer_state_only():
    def make(seed, replica):
        torch.manual_seed(seed)
        model, scale = nn.Sequential(nn.Linear(30, 30), nn.BatchNorm1d(30)), nn.Parameter(torch.randn(30))
        optimizer = torch.optim.Adam([*model.parameters(), scale])
        (model(torch.randn(4, 30)) * scale).square().sum().backward()
        optimizer.step()
        model[1].running_mean.fill_(replica)
        return {"model": model, "scale": scale, "optim": optimizer, "seen": torch.tensor(replica)}

    places = [Place((0,), 0, replica, 3, joined=True) for replica in range(3)]
    states = [make(1, replica) for replica in range(3)]
    images = Images(list(map(piece, states, places)))
    shared = [
        Capturer(place, False).capture(state).shared_bytes
        for state, place in zip(states, places, strict=True)
    ]
    assert images.balanced and sum(shared) == 3 * 4 * (900 + 4 * 30) + 5 * 4
    assert [images.stored_bytes(rank) - shared[rank] for rank in range(3)] == [2 * 120 + 8 + 8] * 3
    spare = make(2, -1)
    images.restore(spare, places[2])
    for key, want in states[2].items():
        assert_same(*(v if torch.is_tensor(v) else v.state_dict() for v in (spare[key], want)))
