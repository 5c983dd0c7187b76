"""Plain values and bare tensors come back bit for bit, with their types."""

import dataclasses
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from mithril_ckpt.errors import InvalidArgument, StateMismatch, UnsupportedState
from mithril_ckpt.format.manifest import ITEM_BYTES
from mithril_ckpt.state import codecs
from mithril_ckpt.state.codecs import register_codec
from mithril_ckpt.state.markers import Gradients, Merged
from mithril_ckpt.state.tensors import TORCH_DTYPES
from tests.support.sameness import assert_same
from tests.support.saved_images import save

Point = namedtuple("Point", "x y")


def round_trip(value, live=None):
    state = {"v": live}
    save({"v": value}).restore(state)
    return state["v"]


VALUES = {
    "scalars": [None, True, 0, -(2**63), 2**63, -(7**9000), 1.0, -0.0, 1e300, 5e-324, 1 - 2j, "", "é\0"],
    "not finite": [float("nan"), -float("nan"), float("inf"), complex("-inf+nanj")],
    "surrogates": {"\ud800": "a\udfffb"},
    "bytes": [b"", b"\xff", bytearray(b"ab"), bytes(range(256)) * 1000, bytearray(70_000)],
    "containers": [(), [()], {1, "a", (2, 3)}, frozenset({frozenset()}), range(-1, 2**70, 3), deque([1], 4)],
    "mappings": [OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1]), {}],
    "typed keys": {1: 0, "1": 1, 1.5: 2, None: 3, False: 4, (1, "a"): 5, b"1": 6, "a.b": 7, "a": {"b": 8}},
    "tensors under typed keys": {
        k: torch.tensor(i) for i, k in enumerate([1, "1", (1,), None, 2**80, "null"])
    },
    "looks like a node": [["tensor"], ["dict", [], []], {"tensor": "tensor"}],
    "long lists": [
        list(range(20_000)),
        tuple(map(float, range(99))),
        [True] * 99,
        [2**64] * 99,
        [1, 1.0] * 99,
    ],
    "paths": [Path("/a/é"), PurePosixPath("b")],
    "torch": [torch.bfloat16, torch.device("cuda:3"), torch.Size([2, 0])],
    "numpy scalars": [np.float32(1.5), np.float64(2), np.bool_(1), np.str_("é"), np.datetime64("2020-01-01")],
    "numpy arrays": [np.arange(6).reshape(2, 3).T, np.arange(4)[::-1], np.array(2.0), np.zeros((0, 2))],
    "odd arrays": [
        np.array(["ab", "c"]),
        np.arange(20_000, dtype=">i4"),
        np.ones(2, "i1,(2,)f4"),
        np.dtype("f2"),
    ],
    "read-only array": np.frombuffer(b"abcd", np.uint8),
}


@pytest.mark.parametrize("name", VALUES)
def test_value_round_trips(name):
    assert_same(round_trip(VALUES[name]), VALUES[name])
    assert_same(save({"v": VALUES[name]}).load(), {"v": VALUES[name]})


def test_bulk_values_stay_out_of_the_manifest():
    images = save({"b": bytes(1 << 20), "l": [0.5] * 100_000})
    assert len(images.manifests[0]) < 5000
    assert images.saved().tensors() == []


def test_containers_keep_what_only_the_live_one_knows():
    assert type(round_trip(Point(1, 2), Point(0, 0))) is Point
    assert round_trip(Point(1, 2)).y == 2
    assert round_trip(defaultdict(list))["new"] == []
    assert round_trip(defaultdict(lambda: 1), defaultdict(lambda: 7))["new"] == 7
    assert round_trip(deque([1, 2], 2), deque()).maxlen == 2


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda seed: torch.Generator().manual_seed(seed), lambda g: torch.rand(1, generator=g).item()),
        (random.Random, lambda g: g.gauss(0, 1)),
        (np.random.default_rng, lambda g: g.random()),
        (lambda seed: np.random.Generator(np.random.Philox(seed)), lambda g: g.random()),
        (np.random.RandomState, lambda g: g.standard_normal()),
    ],
)
def test_generators_continue_in_place_or_anew(make, draw):
    generator, live = make(1), make(2)
    draw(generator)
    assert round_trip(generator, live) is live
    anew = round_trip(generator)
    assert draw(live) == draw(anew) == draw(generator)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", sorted(TORCH_DTYPES.keys() & ITEM_BYTES.keys()))
def test_every_dtype(name):
    dtype = TORCH_DTYPES[name]
    raw = torch.randint(2 if name == "bool" else 256, (3, 4 * dtype.itemsize), dtype=torch.uint8)
    tensor = raw.view(dtype)
    assert_same(round_trip(tensor), tensor)
    live = torch.zeros_like(raw).view(dtype).t()
    assert round_trip(tensor.t(), live) is live
    assert_same(live, tensor.t())


def test_only_quantized_dtypes_are_no_entries():
    assert all(name.startswith("q") for name in TORCH_DTYPES.keys() - ITEM_BYTES.keys())


COMPOSITES = {
    "coo": lambda t: t.to_sparse(),
    "uncoalesced": lambda t: torch.sparse_coo_tensor(
        [[0, 0], [1, 1]], t[0, :2], t.shape, check_invariants=True
    ),
    "csr": lambda t: t.to_sparse_csr(),
    "bsc": lambda t: t.to_sparse_bsc((2, 2)),
    "qint8": lambda t: torch.quantize_per_tensor(t, t.max().item() / 7, 1, torch.qint8),
    "per channel": lambda t: torch.quantize_per_channel(t, t[0] + 0.1, torch.arange(4), 1, torch.quint8),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", COMPOSITES)
def test_sparse_and_quantized_tensors(name):
    want, live = COMPOSITES[name](torch.arange(16.0).view(4, 4)), COMPOSITES[name](torch.eye(4))
    assert round_trip(want, live) is live
    for got in (live, round_trip(want)):
        assert repr(got) == repr(want)
        assert torch.equal(*(t.dequantize() if t.is_quantized else t.to_dense() for t in (got, want)))
    with pytest.raises(StateMismatch):
        round_trip(want, torch.zeros(4, 4))
    with pytest.raises(StateMismatch):
        round_trip(torch.zeros(4, 4), live)


def odd_tensors(start):
    base = torch.arange(start, start + 24.0)
    return {
        "empty": torch.zeros(0, 3),
        "0-d": torch.tensor(float(start)),
        "transposed": base.clone().view(4, 6).t(),
        "stepped": base.clone()[1::3],
        "expanded": base[:3].clone().expand(2, 3),
        "conjugate": torch.complex(base, base).conj(),
        "negative": torch.complex(base, base).conj().imag,
        "channels last": base.view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
        "needs grad": base.clone().requires_grad_(),
    }


def test_odd_tensors_are_restored_in_place():
    live, want = odd_tensors(100), odd_tensors(0)
    before = dict(live)
    save(want).restore(live)
    assert_same(live, want)
    assert all(live[key] is before[key] for key in live)
    assert_same(save(want).load(), want)


def test_only_real_aliases_are_stored_once():
    base = torch.arange(16.0).view(4, 4)
    state = {"a": base, "same": base.detach(), "t": base.t(), "row": base[0], "equal": base.clone()}
    images = save(state)
    assert {t.path[0]: t.alias_of for t in images.saved().tensors() if t.alias_of} == {"same": ("a",)}
    assert images.stored_bytes(0) == 3 * 64 + 16
    loaded = images.load()
    assert_same(loaded, state)
    assert loaded["a"] is loaded["same"]
    apart = {"a": torch.zeros(4, 4), "same": torch.zeros(4, 4)}
    images.restore(apart)
    assert_same(apart, {"a": base, "same": base})
    assert_same(images.load(["same"]), {"same": base})


def test_a_template_that_repeats_one_object_gets_separate_values():
    want = [torch.ones(2), torch.full((2,), 2.0)]
    assert_same(round_trip(want, [torch.zeros(2)] * 2), want)
    assert round_trip([[1], [2]], [[]] * 2) == [[1], [2]]


def test_structure_comes_from_the_checkpoint():
    history, first = [torch.zeros(1)], None
    live = {"history": history, "gone": 1}
    first = history[0]
    want = {"history": [torch.ones(1), torch.ones(2), 3], "new": {"deep": (1,)}}
    assert round_trip(want, live) is live
    assert_same(live, want)
    assert live["history"] is history and history[0] is first
    assert_same(round_trip([torch.ones(1)], history), [torch.ones(1)])


def test_arrays_are_restored_in_place():
    for live in (np.zeros((2, 3)), np.zeros((3, 2)).T, np.zeros((2, 3))[::-1]):
        assert round_trip(np.arange(6.0).reshape(2, 3), live) is live
        assert live.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_restore_counts_as_a_write_for_autograd():
    weight = torch.ones(2, requires_grad=True)
    loss = weight.square().sum()
    round_trip(torch.zeros(2), weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("live", "message"),
    [
        ({"t": torch.zeros(3)}, r"state\['t'\] has the shape \(3,\), but \(2,\) was saved"),
        ({"t": torch.zeros(2).half()}, "is float16, but float32 was saved"),
        ({"t": np.zeros(2)}, "is float64 of shape"),
        ({"n": torch.zeros(2)}, "is a Tensor, but 5 was saved"),
        ({"d": {"x": torch.zeros(1)}}, r"state\['d'\]\['x'\] is not in the checkpoint"),
        ({"other": 1}, "is not in the checkpoint, which has 'ok', 't', 'n', 'd'"),
        ({"n": torch.nn.Linear(1, 1)}, "no state_dict was saved"),
        ({"d": [torch.nn.Linear(1, 1)]}, "is a list, but a dict was saved"),
    ],
)
def test_a_mismatch_is_named_before_anything_is_written(live, message):
    images = save({"ok": torch.ones(2), "t": torch.ones(2), "n": 5, "d": {}})
    state = {"ok": torch.zeros(2), **live}
    with pytest.raises(StateMismatch, match=message):
        images.restore(state)
    assert not state["ok"].any()
    (skipped,) = images.restore(state, strict=False)
    assert skipped.startswith(*live) and state["ok"].all()
    assert all(state[key] is value for key, value in live.items())


def test_only_the_keys_given_are_read():
    images = save({"big": torch.ones(1000), "small": torch.ones(1)})
    assert images.plan({"small": None}).reads[0][:, 3].tolist() == [4]
    with pytest.raises(StateMismatch, match="nope"):
        images.load(["nope"])


class Wrapper(torch.Tensor):
    """A subclass with no storage of its own."""

    @staticmethod
    def __new__(cls, *held):
        return torch.Tensor._make_wrapper_subclass(cls, held[0].shape, dtype=held[0].dtype)

    def __init__(self, *held):
        self.inner_names = [f"t{index}" for index in range(len(held))]
        vars(self).update(zip(self.inner_names, held, strict=True))

    def __tensor_flatten__(self):
        return self.inner_names, None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


def test_subclasses_give_their_storage_or_their_one_inner_tensor():
    class Tagged(torch.Tensor):
        pass

    assert_same(round_trip(torch.ones(2).as_subclass(Tagged)), torch.ones(2))
    assert_same(round_trip(Wrapper(torch.ones(2)), Wrapper(torch.zeros(2))).t0, torch.ones(2))


def cycle():
    held = []
    held.append(held)
    return held


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


class Selfish:
    def state_dict(self):
        return self

    load_state_dict = state_dict


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (object, "builtins.object.*register_codec"),
        (lambda: print, "register_codec"),
        (lambda: {object(): 1}, "as a key"),
        (lambda: {torch.ones(1)}, "torch.Tensor"),
        (lambda: {float("nan"): 1, float("nan"): 2}, "cannot be told apart"),
        (lambda: np.array([object()]), "ndarray of object"),
        (lambda: np.ma.array([1]), "MaskedArray"),
        (lambda: {type("Frozen", (dict,), {"__hash__": object.__hash__})(): 1}, "as a key a .*Frozen"),
        (lambda: np.dtype((np.int8, (2,))), "VoidDType"),
        (lambda: torch.ones([1] * 65), "65 dimensions"),
        (lambda: torch.empty(0).as_strided((0, 1 << 40, 1 << 22), (0, 0, 0)), "too large"),
        (lambda: torch.sparse_csr_tensor([0, 2], [1, 0], [1.0, 2.0], (1, 2)), "bad indices"),
        (lambda: torch.sparse_coo_tensor([[5]], [1.0], (2,)), "bad indices"),
        (cycle, "holds itself"),
        (Selfish, "holds itself"),
        (lambda: torch.ones(1, device="meta"), "meta device"),
        (lambda: torch.nested.nested_tensor([torch.ones(1)]), "nested"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.quint4x2), "int_repr"),
        (freed, "storage was freed"),
        (lambda: Wrapper(torch.ones(2), torch.ones(1)), "Wrapper, a tensor subclass"),
    ],
)
def test_what_cannot_be_saved_is_refused_by_its_path(make, message):
    with pytest.raises(UnsupportedState, match=rf"state\['a'\]\[1\].*{message}"):
        save({"a": [0, make()]})


def test_wrong_arguments():
    layer = torch.nn.Linear(1, 1)
    for call in (
        lambda: save(layer),
        lambda: save({}).restore([]),
        lambda: save({}).load("model"),
        lambda: Merged([]),
        lambda: Merged(layer),
        lambda: Merged([layer, torch.optim.SGD(layer.parameters())]),
        lambda: Gradients([layer]),
        lambda: register_codec(int, str, int),
        lambda: register_codec(Point(1, 2), str, str),
    ):
        with pytest.raises(InvalidArgument):
            call()


def test_codecs(monkeypatch):
    @dataclasses.dataclass
    class Config:
        width: int
        mask: torch.Tensor

    monkeypatch.setattr(codecs, "by_class", {})
    monkeypatch.setattr(codecs, "by_name", {})
    register_codec(Config, vars, lambda fields: Config(**fields), name="config")
    with pytest.raises(InvalidArgument, match="is taken"):
        register_codec(Point, list, Point._make, name="config")
    value, live = Config(3, torch.ones(2)), Config(0, torch.zeros(2))
    assert_same(vars(round_trip(value, live)), vars(value))
    assert not live.mask.any()
    images = save({"c": value})
    codecs.by_name.clear()
    with pytest.raises(UnsupportedState, match="needs the codec 'config'"):
        images.restore({"c": None})
    assert_same(images.load()["c"], vars(value))


KEYS = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.binary()
    | st.text(st.characters()),
    lambda inner: st.tuples(inner, inner),
    max_leaves=3,
)
ARRAYS = arrays.arrays(
    st.sampled_from(["?", "i1", "i8", "f2", "f4", "c16"]), arrays.array_shapes(min_dims=0, min_side=0)
)
STATES = st.recursive(
    KEYS
    | st.floats()
    | st.sets(KEYS, max_size=3)
    | ARRAYS
    | ARRAYS.map(lambda a: torch.from_numpy(a.copy().T)),
    lambda inner: (
        st.lists(inner, max_size=9) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner, max_size=9)
    ),
    max_leaves=20,
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(STATES)
def test_any_state_round_trips_anew_and_onto_itself(value):
    anew = round_trip(value)
    assert_same(anew, value)
    assert_same(round_trip(value, anew), value)
