"""Averaging during the backward pass. Real Gloo groups, one thread for each of three replicas.

With three, the order of a sum shows in its last bits.
"""

import math
import threading
from concurrent import futures
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.utils.checkpoint import checkpoint

from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.recovery import averaging
from mithril_ckpt.recovery.averaging import Exchange, Interrupted, LinkFailed
from mithril_ckpt.recovery.buckets import lay_out, separate_gradients
from tests.recovery import overlap_ranks
from tests.recovery.jobs import PATIENCE_S, until
from tests.recovery.test_averaging import parameter
from tests.support.meshes import mesh_seen_by, shard_of, wrap

LAYERS, WIDTH = 5, 8
ALL, NONE = (True, True, True), (False, False, False)


class Replica:
    """A layer makes one bucket. `loss` and `meddle` are for tests to replace."""

    def __init__(self, index, store, give_up):
        def wait(future):
            while not futures.wait([future], 0.01).done and not give_up.is_set():
                pass
            return future.done()

        self.index, self.step, self.give_up = index, 0, give_up
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        for seed, each in enumerate(self.layers.parameters()):
            nn.init.normal_(each, std=0.4, generator=torch.Generator().manual_seed(seed))
        cpu = torch.device("cpu")
        self.exchange = Exchange(lambda: store, index, 3, cpu, wait, give_up.is_set, (), self.trainable())

    def trainable(self):
        return [each for each in self.layers.parameters() if each.requires_grad]

    def through(self, order, x=None):
        if x is None:
            x = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(10 * self.step + self.index))
        for number in order:
            x = self.layers[number](x).tanh()
        return x

    def loss(self):
        return self.through(range(LAYERS)).square().sum()

    def meddle(self):
        pass

    def backward(self, overlap):
        self.step += 1
        self.layers.zero_grad()
        loss = self.loss()
        with self.exchange.overlapping() if overlap else nullcontext():
            loss.backward()
        self.left_early = len(self.exchange._sent)
        self.meddle()
        self.own = self.gradients()

    def train(self, overlap):
        self.backward(overlap)
        self.finite = self.exchange.average(self.trainable())

    def gradients(self):
        return [None if each.grad is None else each.grad.clone() for each in self.layers.parameters()]


@pytest.fixture
def connect(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(averaging, "BUCKET_BYTES", 4 * (WIDTH + 1) * WIDTH)
    made, give_up = [], threading.Event()

    def connect(kind=Replica):
        store = dist.HashStore()
        made.extend(kind(index, store, give_up) for index in range(3))
        return made[-3:]

    yield connect
    give_up.set()
    for replica in made:
        replica.exchange.abandon()
    for replica in made:
        replica.exchange.close()
    assert all(replica.exchange.ended(PATIENCE_S) for replica in made)


def step(replicas, overlaps):
    pool = futures.ThreadPoolExecutor()
    list(pool.map(Replica.train, replicas, overlaps, timeout=PATIENCE_S))
    pool.shutdown()


def check_means(replicas, contributors=3):
    for position in range(2 * LAYERS):
        own = [each for replica in replicas[:contributors] if (each := replica.own[position]) is not None]
        for replica in replicas:
            expected = sum(own) / contributors if own else None
            torch.testing.assert_close(replica.gradients()[position], expected)


def check_as_without_overlap(connect, kind, steps=(ALL,) * 4):
    """Returns how many buckets left in the last backward pass."""
    replicas, plain = connect(kind), connect(kind)
    for overlaps in steps:
        step(replicas, overlaps)
        step(plain, NONE)
        check_means(replicas)
        for replica in replicas:
            torch.testing.assert_close(replica.gradients(), plain[0].gradients(), rtol=0, atol=0)
    return [replica.left_early for replica in replicas]


def test_buckets_grow_from_the_last_layer_and_shrink_towards_the_first():
    model = nn.Sequential(*(nn.Linear(1024, 1024, device="meta") for _ in range(48)))
    sizes_mb = [4 * bucket.count >> 20 for bucket in lay_out(list(model.parameters()), 32 << 20)]
    assert sizes_mb[:4] == [4, 4, 8, 16] and sizes_mb[-1] == min(sizes_mb) == 4 and max(sizes_mb) <= 32


def test_gradients_that_share_bytes_are_separated_and_neighbours_are_not():
    left, right, whole, unused = parameters = [nn.Parameter(torch.ones(count)) for count in (2, 2, 4, 1)]
    ((torch.cat([left, right]) + whole.view(4)) * torch.arange(4.0)).sum().backward()
    assert left.grad.data_ptr() == whole.grad.data_ptr()
    separate_gradients(parameters)
    assert whole.grad.tolist() == [0, 1, 2, 3] and unused.grad is None
    whole.grad.zero_()
    assert left.grad.tolist() == [0, 1] and right.grad.tolist() == [2, 3]
    assert right.grad.data_ptr() == left.grad.data_ptr() + left.nbytes


def test_gradients_that_share_bytes_get_their_own_means(connect):
    class Aliased(Replica):
        def loss(self):
            both = self.layers[0].bias.view(1, -1) + self.layers[4].bias.view(1, -1)
            return self.through([1, 2, 3] + [4] * self.index, both).sum()

    check_as_without_overlap(connect, Aliased, [ALL] * 3)


@pytest.mark.parametrize("operation", ["sum", "avg"])
def test_a_replica_without_a_partial_gradient_gets_the_mean_as_one(connect, operation):
    mesh, placements = mesh_seen_by(0, [[0, 1], [2, 3]]), (Shard(0), Partial(operation))
    gains = [nn.Parameter(shard_of(torch.ones(4), mesh, [Shard(0), Replicate()])) for _ in range(3)]
    for gain in gains[:2]:
        gain.grad = wrap(torch.full((2,), 3.0), mesh, placements, [4])
    with futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda replica, gain: replica.exchange.average([gain]), connect(), gains))
    for gain in gains:
        assert gain.grad.placements == placements and gain.grad._local_tensor.tolist() == [2, 2]


def test_a_gradient_that_is_sharded_unlike_its_parameter_is_refused():
    mesh = mesh_seen_by(0, [0, 1])
    gain = nn.Parameter(shard_of(torch.ones(4), mesh, [Replicate()]))
    gain.grad = shard_of(torch.ones(4), mesh, [Shard(0)])
    with pytest.raises(UnsupportedState, match="sharded in another way"):
        lay_out([gain], 64)[0].pack(torch.empty(4), 3)


def test_all_buckets_but_the_last_leave_in_the_backward_pass(connect):
    assert check_as_without_overlap(connect, Replica) == [LAYERS - 1] * 3


def test_each_replica_may_overlap_or_not_in_any_step(connect):
    steps = [(True, False, False), (False, True, False), NONE, ALL, NONE, (False, False, True), ALL]
    assert check_as_without_overlap(connect, Replica, steps) == [LAYERS - 1] * 3


def test_buckets_leave_in_the_order_in_which_they_get_ready(connect):
    class Backwards(Replica):
        def loss(self):
            hidden = self.through([4, 3])
            hidden.register_hook(lambda _: setattr(self, "left_by_then", len(self.exchange._sent)))
            return self.through([2, 1, 0], hidden).sum()

    replicas = connect(Backwards)
    for _ in range(2):
        step(replicas, ALL)
    assert [replica.left_by_then for replica in replicas] == [3, 3, 3]
    check_means(replicas)


def test_layers_that_replicas_use_in_other_orders_or_not_at_all(connect):
    class Routed(Replica):
        def loss(self):
            order = [[0, 1, 2], [2, 1], [1, 0, 3] if self.step > 2 else [1, 0]][self.index]
            return self.through(order[:: -1 if self.step % 2 else 1]).sum()

    assert all(check_as_without_overlap(connect, Routed, [ALL] * 5))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_layer_that_comes_to_be_used_twice(connect, reentrant):
    class Checkpointed(Replica):
        def loss(self):
            x = self.through([0])
            for order in ([4, 1] if self.step > 2 else [1], [2], [3, 4]):
                x = checkpoint(self.through, order, x, use_reentrant=reentrant)
            return x.sum()

    assert all(check_as_without_overlap(connect, Checkpointed))


def test_earlier_micro_batches_and_a_scaled_loss(connect):
    class Accumulating(Replica):
        def loss(self):
            scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
            scaler.scale(self.through([0, 2, 4]).sum()).backward()
            return scaler.scale(super().loss())

    assert check_as_without_overlap(connect, Accumulating) == [LAYERS - 1] * 3


def test_gradients_that_are_wider_than_their_parameters(connect):
    class Narrow(Replica):
        def loss(self):
            if self.step == 1:
                for each in self.layers.bfloat16().parameters():
                    each.grad_dtype = torch.float32
            x = torch.full((4, WIDTH), 0.3 + self.index, dtype=torch.bfloat16)
            return self.through(range(LAYERS - self.index), x).sum()

    assert check_as_without_overlap(connect, Narrow, [ALL] * 3) == [LAYERS - 1] * 3


def overlap_again(replica):
    with replica.exchange.overlapping():
        replica.loss().backward()


def unscale(replica):
    gradients = [each.grad for each in replica.trainable()]
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, torch.zeros(1), torch.tensor(0.5))


def swap_data(replica):
    one, other = (replica.layers[number].bias.grad for number in (2, 3))
    one.data, other.data = other.data, one.data


CHANGES = {
    "backward": lambda replica: replica.loss().backward(),
    "overlapped backward": overlap_again,
    "unscaled": unscale,
    "through data": lambda replica: replica.layers[3].bias.grad.data.neg_(),
    "through numpy": lambda replica: replica.layers[3].bias.grad.numpy().fill(1),
    "replaced": lambda replica: setattr(replica.layers[3].bias, "grad", torch.ones(WIDTH)),
    "data swapped": swap_data,
    "transposed": lambda replica: replica.layers[3].weight.grad.t_(),
    "dropped": lambda replica: replica.layers[3].zero_grad(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_gradient_that_changes_after_it_has_left_is_averaged_again(connect, change):
    class Meddling(Replica):
        def meddle(self):
            if self.index == 1:
                CHANGES[change](self)

    steps = [ALL, (True, True, False)]
    assert check_as_without_overlap(connect, Meddling, steps) == [LAYERS - 1, LAYERS - 1, 0]


def test_a_write_that_a_hook_begins_may_land_after_the_backward_pass(connect):
    class Hooked(Replica):
        def loss(self):
            if self.step == 1:
                self.layers[3].bias.register_post_accumulate_grad_hook(self.begin)
                self.layers[4].bias.register_post_accumulate_grad_hook(self.read)
            return super().loss()

        def begin(self, parameter):
            self.pending = parameter.grad.numpy()

        def read(self, parameter):
            parameter.grad.norm()

        def meddle(self):
            self.pending *= 2

    assert check_as_without_overlap(connect, Hooked, [ALL] * 5) == [LAYERS - 2] * 3


@pytest.mark.parametrize("writes", [True, False])
@pytest.mark.parametrize("flat", ["by hand", "by autograd"])
def test_a_write_to_a_flat_buffer_is_not_hidden_by_the_next_gradient_in_it(connect, flat, writes):
    class Flat(Replica):
        def loss(self):
            biases = [self.layers[number].bias for number in (4, 2)]
            buffer = torch.full((2, WIDTH), 0.1 * self.index)
            hidden = self.through([0, 1])
            if flat == "by hand":
                biases[0].grad, biases[1].grad = buffer
            else:  # It keeps such views, as it does those that the backward pass of a `cat` makes.
                for row, bias in enumerate(biases * (self.step == 1)):
                    bias.register_hook(lambda gradient, row=row: self.rows[row].view_as(gradient))
                self.rows = buffer
            hidden = self.through([2], hidden)
            hidden.register_hook(lambda _: self.write(biases[0]))
            return self.through([3, 4], hidden).sum()

        def write(self, bias):
            if writes:
                bias.grad.add_(1)

    expected = LAYERS - 3 if writes else LAYERS - 1
    assert check_as_without_overlap(connect, Flat, [ALL] * 5) == [expected] * 3


def test_a_bucket_that_changes_in_every_step_stops_leaving_early(connect):
    class Meddling(Replica):
        meddle = CHANGES["through data"]

    assert check_as_without_overlap(connect, Meddling, [ALL] * 5) == [LAYERS - 2] * 3


def test_a_gradient_that_is_only_read_is_summed_once(connect, monkeypatch):
    replicas, sums = connect(), []
    step(replicas, ALL)
    link = replicas[0].exchange._link
    monkeypatch.setattr(link, "begin_sum", lambda tensor, real=link.begin_sum: sums.append(1) or real(tensor))
    replicas[0].meddle = lambda: nn.utils.get_total_norm([each.grad for each in replicas[0].trainable()])
    step(replicas, ALL)
    assert len(sums) == LAYERS + 1  # And the flags.


def test_layers_are_frozen_unfrozen_and_exchanged_for_others_of_their_size(connect):
    class Unfreezing(Replica):
        def loss(self):
            frozen = {3: [4], 4: [4], 5: [3], 6: [3]}.get(self.step, [])
            for number, layer in enumerate(self.layers):
                layer.requires_grad_(number not in frozen)
            return super().loss()

    steps = [(True, True, False)] * 9
    assert check_as_without_overlap(connect, Unfreezing, steps) == [LAYERS - 1, LAYERS - 1, 0]


def test_a_replica_that_does_not_contribute_gets_the_mean_of_the_others(connect):
    class Behind(Replica):
        def loss(self):
            return super().loss() * math.nan if self.index == 2 else self.through([0, 1, 2, 4]).sum()

    replicas = connect(Behind)
    for replica in replicas:
        replica.exchange.set_contributors(2, contributes=replica.index < 2)
    for overlaps in (ALL, ALL, (True, True, False)):
        step(replicas, overlaps)
        check_means(replicas, contributors=2)
        assert all(replica.finite for replica in replicas)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_only_the_replica_whose_own_gradient_is_not_finite_says_so(connect, value):
    replicas = connect()
    replicas[1].meddle = lambda: replicas[1].layers[4].weight.grad.data[2, 3].fill_(value)
    for _ in range(2):
        step(replicas, ALL)
        assert [replica.finite for replica in replicas] == [True, False, True]


def test_a_lone_replica_says_so_too_and_large_halves_are_no_alarm():
    alone = Exchange(dist.HashStore, 0, 1, torch.device("cpu"), lambda _: True, lambda: False)
    sparse = parameter(1)
    sparse.grad = sparse.grad.to_sparse()
    sound = [parameter(60_000, torch.float16), parameter(3e38), parameter(None), parameter(1, shape=(0,))]
    assert alone.average([*sound, sparse]) and alone.average([])
    assert not alone.average([*sound, parameter(complex(0, math.inf), torch.complex64)])
    alone.close()


def test_a_silent_peer_holds_up_no_backward_pass_and_the_late_sums_touch_no_gradient(connect):
    first, *others = replicas = connect()
    step(replicas, ALL)
    first.backward(overlap=True)
    assert first.left_early == LAYERS - 1
    sums = [each.done for each in first.exchange._sent]
    first.give_up.set()
    with pytest.raises(Interrupted):
        first.exchange.average(first.trainable())
    first.exchange.abandon()
    for replica in others:
        replica.backward(overlap=True)
    assert [each.result(PATIENCE_S) for each in sums] == [None] * (LAYERS - 1)
    torch.testing.assert_close(first.gradients(), first.own, rtol=0, atol=0)


def test_a_link_that_fails_in_the_backward_pass_is_reported_afterwards(connect):
    first, *others = replicas = connect()
    step(replicas, ALL)
    for replica in others:
        replica.exchange.abandon()
    until(lambda: all(replica.exchange.ended() for replica in others), "the others to leave")
    first.backward(overlap=True)
    with pytest.raises(LinkFailed):
        first.exchange.average(first.trainable())


def test_replicas_of_two_ranks(launch):
    replicas = [launch.job("aa"), launch.job("bb")]
    for inside in ("FSDP2", "FSDP2 without sync", "FSDP2 with checkpointing", "FSDP2 in one group, mixed"):
        for early, again in overlap_ranks.compare(launch, replicas, inside):
            assert early >= overlap_ranks.BLOCKS and not again
    for inside in ("DDP", "DDP with bucket views"):  # It averages each gradient after that has left.
        assert all(again for _, again in overlap_ranks.compare(launch, replicas, inside))
