"""Four real Gloo ranks run every case; test_distributed.py starts them and reads their verdicts."""

import copy
import json
import sys
import traceback
from datetime import timedelta
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from mithril_ckpt.errors import StateMismatch, UnsupportedState
from mithril_ckpt.state.capture import Capturer
from mithril_ckpt.state.markers import RNG, Gradients, Merged, PerRank
from mithril_ckpt.state.place import Place
from tests.support.sameness import assert_same
from tests.support.saved_images import Images, judge, piece, save

WORLD = 4
ALL = (0, 1, 2, 3)
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


class Net(nn.Module):
    """No size divides by four, and `out` has fewer rows than there are ranks."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.up, self.down, self.out = nn.Linear(7, 10), nn.Linear(10, 7), nn.Linear(7, 2)

    def forward(self, x):
        return self.out(self.down(self.up(x).tanh()))


@cache
def mesh_of(ranks, shape=None, names=None):
    return DeviceMesh("cpu", torch.tensor(ranks).view(shape or (-1,)), mesh_dim_names=names)


def tensor_parallel(net, mesh):
    return parallelize_module(net, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def sharded(net, mesh):
    for module in (net.up, net.down, net):
        fully_shard(module, mesh=mesh)
    return net


def fsdp_over_tp(net):
    mesh = mesh_of(ALL, (2, 2), ("dp", "tp"))
    return sharded(tensor_parallel(net, mesh["tp"]), mesh["dp"])


def fsdp_over_whole_tp(net):
    mesh = mesh_of(ALL, (2, 2), ("dp", "tp"))
    out = ColwiseParallel(use_local_output=True, output_layouts=torch.distributed.tensor.Replicate())
    parallelize_module(net, mesh["tp"], {"out": out})
    return fsdp_over_tp(net)


LAYOUTS = {
    "ddp": (ALL, lambda net: DistributedDataParallel(net)),
    "fsdp": (ALL, lambda net: sharded(net, mesh_of(ALL))),
    "fsdp3": ((0, 1, 2), lambda net: sharded(net, mesh_of((0, 1, 2)))),
    "fsdp2": ((2, 3), lambda net: sharded(net, mesh_of((2, 3)))),
    "hsdp": (ALL, lambda net: sharded(net, mesh_of(ALL, (2, 2), ("replicate", "shard")))),
    "tp": ((0, 1), lambda net: tensor_parallel(net, mesh_of((0, 1)))),
    "fsdp_tp": (ALL, fsdp_over_whole_tp),
    "single": ((1,), lambda net: net),
}


def place_in(ranks):
    return Place(ranks, ranks.index(dist.get_rank())) if dist.get_rank() in ranks else None


def build(layout, seed, optimizer=torch.optim.AdamW):
    ranks, wrap = LAYOUTS[layout]
    place = place_in(ranks)
    if place is None:
        return None, None
    model = wrap(Net(seed))
    return {"model": model, "optim": optimizer(model.parameters(), lr=0.1, foreach=False)}, place


def train(state, steps, data_rank=0):
    for step in steps:
        x = torch.randn(3, 7, generator=torch.Generator().manual_seed(100 * step + data_rank))
        state["optim"].zero_grad()
        state["model"](x).square().sum().backward()
        state["optim"].step()


def full(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def wholes(state):
    found = {}
    for name, parameter in state["model"].named_parameters():
        name = name.removeprefix("module.").replace("_checkpoint_wrapped_module.", "")
        found[name] = full(parameter)
        found.update({f"{name}/{k}": full(v) for k, v in state["optim"].state.get(parameter, {}).items()})
    return found


def from_all(value):
    gathered = [None] * WORLD
    dist.all_gather_object(gathered, value)
    return [one for one in gathered if one is not None]


def save_all(state, place, overlap=True):
    images = Images(
        sorted(from_all(piece(state, place, overlap) if place else None), key=lambda p: p[0].rank)
    )
    assert images.balanced
    return images


@cache
def trained(layout):
    state, place = build(layout, seed=1)
    if place:
        train(state, range(2))
    return save_all(state, place), from_all(wholes(state) if place else None)[0], state


def reshard(source, target):
    images, want, _ = trained(source)
    state, place = build(target, seed=2)
    if place:
        assert images.restore(state, place) == []
        assert_same(wholes(state), want)
        for parameter, moments in state["optim"].state.items():
            assert getattr(moments["exp_avg"], "placements", None) == getattr(parameter, "placements", None)


def resume(layout):
    images, _, running = trained(layout)
    state, place = build(layout, seed=2)
    if place:
        images.restore(state, place)
        if layout.startswith("fsdp") and layout != "fsdp_tp":
            assert images.fetched == [place.rank]
        train(state, range(2, 4))
        train(running, range(2, 4))
        assert_same(wholes(state), wholes(running))


def stored_once(layout):
    images, want, _ = trained(layout)
    stored = [images.stored_bytes(rank) for rank in range(len(images.receipts))]
    counters = sum(name.endswith("/step") for name in want) * 4 * (len(stored) - 1)
    assert sum(stored) - sum(t.nbytes for t in want.values()) == (0 if layout == "ddp" else counters)
    if layout == "ddp":
        assert max(stored) - min(stored) <= 80


def loads_whole(layout):
    images, want, _ = trained(layout)
    loaded = images.load()
    Net(3).load_state_dict(loaded["model"])
    moments = {f"{name}/{k}": v for name, one in loaded["optim"]["state"].items() for k, v in one.items()}
    assert_same(dict(sorted({**loaded["model"], **moments}.items())), dict(sorted(want.items())))


for one in LAYOUTS:
    for other in LAYOUTS:
        CASES[f"{one}_to_{other}"] = lambda one=one, other=other: reshard(one, other)
    CASES[f"{one}_loads_whole"] = lambda one=one: loads_whole(one)
    CASES[f"{one}_resumes_exactly"] = lambda one=one: resume(one)
for one in ("ddp", "hsdp", "fsdp", "fsdp_tp"):
    CASES[f"{one}_is_stored_once"] = lambda one=one: stored_once(one)


@case
def uneven_fsdp_over_tp_has_fsdps_own_order():
    # Nine rows over (4, 2) is where cutting in blocks and cutting in FSDP's order differ; (2, 2) has five.
    mesh = mesh_of(ALL, (2, 2), ("dp", "tp"))
    for rows in (1, 2, 3, 5, 9):
        torch.manual_seed(rows)
        layer = nn.Linear(3, rows)
        want = copy.deepcopy(layer.state_dict())
        fully_shard(parallelize_module(layer, mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
        assert_same(save_all({"model": layer}, place_in(ALL)).load()["model"], want)


@case
def ddp_buffers_are_private_and_fall_back_on_rank_0():
    def make():
        return {"model": DistributedDataParallel(nn.BatchNorm1d(3), broadcast_buffers=False)}

    state, place = make(), place_in(ALL)
    state["model"].module.running_mean.fill_(place.rank + 1)
    images, fresh, alone = save_all(state, place), make(), {"model": nn.BatchNorm1d(3)}
    images.restore(fresh, place)
    images.restore(alone)
    assert fresh["model"].module.running_mean.tolist() == [place.rank + 1] * 3
    assert alone["model"].running_mean.tolist() == [1] * 3


@case
def wrappers_under_ddp_leave_no_trace():
    net = Net(1)
    net.up = checkpoint_wrapper(net.up)
    images = save_all({"model": DistributedDataParallel(net)}, place_in(ALL))
    assert_same(images.load()["model"], Net(1).state_dict())
    other = Net(2)
    other.down = checkpoint_wrapper(other.down)
    other.register_load_state_dict_post_hook(lambda *_: None)
    images.restore({"model": DistributedDataParallel(other)}, place_in(ALL))
    assert_same(other.state_dict(), Net(1).state_dict())


def scheduled(seed, ranks, zero=True):
    """One group is a single parameter, so under ZeRO most ranks have no share in it."""
    from torch.distributed.optim import ZeroRedundancyOptimizer  # Importing it warns, so only the ranks do.

    group, net = mesh_of(ranks).get_group(), Net(seed)
    *most, last = net.parameters()
    groups = [{"params": most, "lr": 0.1 * seed}, {"params": [last], "lr": 0.2 * seed}]
    optim = ZeroRedundancyOptimizer(groups, torch.optim.Adam, group) if zero else torch.optim.Adam(groups)
    model = DistributedDataParallel(net, process_group=group, find_unused_parameters=True)
    return {"model": model, "optim": optim, "sched": torch.optim.lr_scheduler.ExponentialLR(optim, 0.5)}


def follow_schedule(state, steps):
    for step in steps:
        train(state, [step])
        state["sched"].step()


@case
def zero_resumes_exactly_and_reshards_to_and_from_a_plain_optimizer():
    place, running = place_in(ALL), {zero: scheduled(1, ALL, zero) for zero in (True, False)}
    for state in running.values():
        follow_schedule(state, range(2))
    saved = {zero: save_all(state, place) for zero, state in running.items()}
    want = wholes(running[False])
    assert sum(map(saved[True].stored_bytes, ALL)) == sum(tensor.nbytes for tensor in want.values())
    assert len(saved[True].load()["optim"]["state"]) == 6
    for state in running.values():
        follow_schedule(state, range(2, 4))
    assert_same(running[True]["model"].state_dict(), running[False]["model"].state_dict())
    for was_zero, ranks, zero in [
        (True, ALL, True),
        (True, (2, 3), True),
        (True, ALL, False),
        (False, ALL, True),
    ]:
        if where := place_in(ranks):
            fresh = scheduled(2, ranks, zero)
            assert saved[was_zero].restore(fresh, where) == []
            assert [group["lr"] for group in fresh["optim"].param_groups] == [0.025, 0.05]
            follow_schedule(fresh, range(2, 4))
            assert_same(fresh["model"].state_dict(), running[False]["model"].state_dict())


@case
def post_local_sgd_is_private_or_refused():
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    def make(seed):
        state, _ = build("ddp", seed)
        return state | {"optim": PostLocalSGDOptimizer(state["optim"], PeriodicModelAverager(4))}

    state, fresh, place = make(1), make(2), place_in(ALL)
    with state["model"].no_sync():
        train(state, range(2), place.rank)
    with pytest.raises(UnsupportedState, match=r"differ between ranks.*PerRank"):
        piece(state, place)
    save_all({"own": PerRank(state)}, place).restore({"own": PerRank(fresh)}, place)
    assert_same(wholes(fresh), wholes(state))
    assert fresh["optim"].averager.step == 2


def stages(seed, mine, mesh):
    torch.manual_seed(seed)
    layers = {str(index): nn.Linear(5, 3) for index in range(4)}
    parts = [nn.ModuleDict({str(index): layers[str(index)]}) for index in mine]
    for part in parts if mesh else ():
        fully_shard(part[next(iter(part))], mesh=mesh)
    optimizers = [
        torch.optim.Adam(part.parameters(), lr=seed + index) for index, part in zip(mine, parts, strict=True)
    ]
    return {"optim": Merged(optimizers), "model": Merged(parts)}


def stage_wholes(state):
    found = {}
    for part, optimizer in zip(state["model"].parts, state["optim"].parts, strict=True):
        lr = optimizer.param_groups[0]["lr"]
        found.update(
            {name: (value, lr) for name, value in wholes({"model": part, "optim": optimizer}).items()}
        )
    return found


@case
def pipeline_stages_move_between_ranks():
    mesh, place = mesh_of(ALL, (2, 2), ("pp", "dp")), place_in(ALL)
    stage = mesh.get_coordinate()[0]
    state = stages(1, [stage, stage + 2], mesh["dp"])
    for part, optimizer in zip(state["model"].parts, state["optim"].parts, strict=True):
        part[next(iter(part))](torch.ones(2, 5)).sum().backward()
        optimizer.step()
    images = save_all(state, place)
    want = {name: value for one in from_all(stage_wholes(state)) for name, value in one.items()}
    for fresh, where in [
        (stages(2, [stage, stage + 2], mesh["dp"]), place),
        (stages(2, [2 * stage, 2 * stage + 1], mesh["dp"]), place),
        (stages(2, [place.rank], None), place),
        (stages(2, range(4), None), Place()),
    ]:
        images.restore(fresh, where)
        got = stage_wholes(fresh)
        assert len(got) == 8 * len(fresh["model"].parts)
        assert_same(got, {name: want[name] for name in got})
    assert len(images.load()["model"]) == len(images.load()["optim"]["state"]) == 8


@case
def one_key_on_two_meshes_is_not_mixed():
    mesh, place = mesh_of(ALL, (2, 2), ("pp", "dp")), place_in(ALL)
    mine = torch.arange(6.0) + 10 * mesh.get_coordinate()[0]
    images = save_all({"w": distribute_tensor(mine, mesh["dp"], [Shard(0)])}, place)
    whole = {"w": torch.zeros(6)}
    images.restore(whole, place)
    assert_same(whole["w"], mine)
    with pytest.raises(StateMismatch, match=r"state\['w'\] differed between ranks 0 and 2"):
        images.restore(whole)


@case
def partial_and_foreign_meshes_are_refused():
    partial = DTensor.from_local(torch.ones(2), mesh_of(ALL), [Partial()])
    with pytest.raises(UnsupportedState, match=r"state\['p'\].*redistribute"):
        piece({"p": partial}, place_in(ALL))
    with pytest.raises(UnsupportedState, match=r"state\['s'\].*process_group"):
        piece({"s": distribute_tensor(torch.ones(8), mesh_of(ALL), [Shard(0)])}, Place((dist.get_rank(),)))


@case
def one_hsdp_shard_group_can_save_alone():
    _, want, _ = trained("hsdp")
    state, _ = build("hsdp", seed=1)
    train(state, range(2))
    loaded = save_all(state, place_in((2, 3))).load()["model"]
    assert_same(dict(loaded), {name: want[name] for name in loaded})


@case
def sharded_gradients_and_private_values():
    state, place = build("fsdp", seed=1)
    train(state, [0], place.rank)
    images = save_all({"g": Gradients(state["model"]), "n": PerRank(place.rank), "rng": RNG()}, place)
    fresh, smaller = build("fsdp3", seed=2)
    want = [full(p.grad) for p in state["model"].parameters()]
    if smaller:
        target = {"g": Gradients(fresh["model"]), "n": PerRank(None), "rng": RNG()}
        assert images.restore(target, smaller) == []
        assert_same([full(p.grad) for p in fresh["model"].parameters()], want)
        assert target["n"].value == smaller.rank


@case
def factored_moments_come_back_sharded():
    state, _ = build("single", seed=1, optimizer=torch.optim.Adafactor)
    if state:
        train(state, range(2))
    images, want = save_all(state, place_in((1,))), from_all(wholes(state) if state else None)[0]
    fresh, place = build("fsdp", seed=2, optimizer=torch.optim.Adafactor)
    images.restore(fresh, place)
    assert_same(wholes(fresh), want)
    assert fresh["optim"].state[fresh["model"].up.weight]["row_var"].placements == (Shard(0),)


class AppState:
    """The wrapper that torch's own checkpoint tutorial has people write."""

    def __init__(self, state):
        self.model, self.optim = state["model"], state["optim"]

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(self.model, self.optim), strict=True))

    def load_state_dict(self, state):
        set_state_dict(
            self.model, self.optim, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )


class RawState(AppState):
    def state_dict(self):
        return {"model": self.model.state_dict(), "optim": self.optim.state_dict()}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optim.load_state_dict(state["optim"])


@case
def dtensors_inside_a_stateful_object_reshard():
    state, place = build("fsdp", seed=1)
    train(state, range(2))
    for wrapper in (AppState, RawState):
        images, want = save_all({"app": wrapper(state)}, place), wholes(state)
        fresh, _ = build("hsdp", seed=2)
        images.restore({"app": wrapper(fresh)}, place)
        assert_same(dict(sorted(wholes(fresh).items())), dict(sorted(want.items())))


@case
def joined_replicas_split_shared_state_and_keep_the_rest():
    mesh = mesh_of(ALL, (2, 2), ("pp", "dp"))
    replica, local_rank = mesh.get_coordinate()
    place = Place((2 * replica, 2 * replica + 1), local_rank, replica, 2, joined=True)

    def make(seed):
        model = sharded(Net(seed), mesh["dp"])
        return {"model": model, "optim": torch.optim.AdamW(model.parameters())}

    state = make(1)
    train(state, range(2))
    images, want = save_all(state | {"n": PerRank(place.rank), "at": replica}, place), wholes(state)
    assert sum(map(images.stored_bytes, ALL)) == sum(t.nbytes for t in want.values())
    fresh = make(2) | {"n": PerRank(-1), "at": None}
    assert images.restore(fresh, place, source_rank=(place.rank + 2) % 4, stand_in=True) == ["n"]
    assert (fresh["n"].value, fresh["at"]) == (-1, 1 - replica)
    assert_same(wholes(fresh), want)
    net = Net(3)
    alone = {"model": net, "optim": torch.optim.AdamW(net.parameters())}
    images.restore(alone)
    assert_same(wholes(alone), want)


@case
def writes_through_a_dtensor_or_its_local_tensor_are_noticed():
    layer = fully_shard(nn.Linear(64, 64, bias=False), mesh=mesh_of(ALL))
    state, capturer = {"m": layer, "o": torch.optim.SGD(layer.parameters())}, Capturer(place_in(ALL), True)
    for write in (lambda: layer.weight.add_(1), lambda: layer.weight._local_tensor.add_(1)):
        capture = capturer.capture(state)
        layer(torch.ones(64)).sum().backward()
        assert capture.changed() is None
        with torch.no_grad():
            write()
        assert capture.changed() == "state['m']['weight']"


@case
def an_overflow_is_named_by_the_rank_that_has_it_under_zero_and_fsdp():
    capturer, state = Capturer(place_in(ALL), False), scheduled(1, ALL)
    train(state, range(1))
    assert judge(capturer.capture(state)) == ""
    own = list(state["optim"].optim.state.values())[:1]
    for moments in own:
        moments["exp_avg_sq"].fill_(torch.inf)
    assert judge(capturer.capture(state)).endswith("['exp_avg_sq']") == bool(own)
    assert own or dist.get_rank()

    net = sharded(Net(1), mesh_of(ALL))
    net.out.bias.detach().fill_(torch.nan)
    expected = "state['model']['out.bias']" if dist.get_rank() < 2 else ""
    assert judge(capturer.capture({"model": net})) == expected


@case
def a_plain_checkpoint_fills_a_model_built_on_meta():
    with torch.device("meta"):
        net = Net(2)
    images, state = save({"model": Net(1)}), {"model": sharded(net, mesh_of(ALL))}
    with pytest.raises(UnsupportedState, match="meta device"):
        images.restore(state, place_in(ALL))
    net.to_empty(device="cpu")
    images.restore(state, place_in(ALL))
    assert_same(net(torch.ones(7)).detach(), Net(1)(torch.ones(7)).detach())


def main(folder, rank):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), WORLD)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD, timeout=timedelta(seconds=60))
    for ranks, _ in LAYOUTS.values():  # Making a group is collective, even for the ranks outside it.
        mesh_of(ranks)
    verdicts = {}
    for name, function in CASES.items():
        try:
            function()
            verdicts[name] = ""
        except BaseException:
            verdicts[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(verdicts))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
