"""Advice about a replica group, most of it followed by a group of one in this process."""

import re
import socket
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard

import mithril_ckpt as mc
from mithril_ckpt.recovery import private_backups, settings, store
from tests.advice.following import refused
from tests.support.agents import eventually
from tests.support.commands import mithril
from tests.support.meshes import mesh_seen_by, shard_of
from tests.support.processes import Job
from tests.support.sameness import assert_same

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture(autouse=True)
def new_store(monkeypatch):
    servers = []

    def start():
        servers.append(store.serve())
        monkeypatch.setenv("MITHRIL_STORE", store.address_of(servers[-1]))

    for name, value in {"REPLICAS": "1", "REPLICA": "0", "HOST": "127.0.0.1"}.items():
        monkeypatch.setenv(f"MITHRIL_{name}", value)
    start()
    return start


def train(state=None, total=2, root="run", forward=lambda model: model(torch.ones(2)), **options):
    """The committed steps. The root then holds the model as they left it."""
    state = {"model": nn.Linear(2, 2)} | (state or {})
    model, committed = state["model"], []
    state["optim"] = optimizer = torch.optim.SGD(model.parameters())
    with mc.Checkpointer(root) as ckpt, mc.ReplicaGroup(ckpt, state, **options) as job:
        for step in job.steps(total):
            optimizer.zero_grad()
            forward(model).sum().backward()
            if job.commit(model):
                optimizer.step()
                committed.append(step)
    assert_same(dict(mc.load(root, total)["model"]), dict(model.state_dict()))
    return committed


@pytest.mark.parametrize(
    ("options", "advice", "change"),
    [
        ({"on_fault": "restart"}, "Give 'replace'", {"on_fault": "replace"}),
        ({"on_fault": "restart", "min_replicas": 1}, "or 'shrink'", {"on_fault": "shrink"}),
        ({"on_fault": "shrink", "min_replicas": 2}, "give 1..1", {"min_replicas": 1}),
        ({"save_every": 0}, "1 or more", {"save_every": 1}),
        ({"total": 2.0}, "the number of the last step", {"total": 2}),
    ],
)
def test_an_option_is_changed(options, advice, change):
    with refused(advice):
        train(**options)
    assert train(**options | change) == [1, 2]


@pytest.mark.parametrize(
    ("name", "wrong", "advice"),
    [
        ("MITHRIL_STORE", "127.0.0.1", "Give it as HOST:PORT"),
        ("MITHRIL_REPLICAS", "0", "the number of replicas"),
        ("MITHRIL_REPLICA", "1", "Set it to 0..0"),
    ],
)
def test_a_variable_is_set(name, wrong, advice):
    with pytest.MonkeyPatch.context() as patch, refused(advice):
        patch.setenv(name, wrong)
        train()
    assert train() == [1, 2]


def test_a_finished_job_goes_further_at_a_new_store_and_back_to_a_step(new_store):
    train(save_every=1)
    with refused("start a new store"):
        train(total=4, save_every=1)
    new_store()
    assert train(total=3) == [3]
    with refused("each job its own store"):
        train(root="other", save_every=7)
    new_store()
    assert train(root="other", save_every=7) == [1, 2]
    new_store()
    with refused("Give a step"):
        train(resume_from=2.0)
    assert train(total=4, resume_from=2) == [3, 4]


def test_a_lazy_model_runs_forward_first():
    model = nn.LazyLinear(2)
    with refused("Run a forward pass before"):
        train({"model": model})
    model(torch.ones(2))
    assert train({"model": model}) == [1, 2]


def test_the_reserved_key_is_renamed():
    with refused("Rename it"):
        train({private_backups.ABSENT_KEY: 5})
    train({"mine": 5})
    assert mc.load("run")["mine"] == 5


def embed(me, root, sparse):
    model = nn.Embedding(3, 2, sparse=sparse)
    return train({"model": model}, root=root, forward=lambda model: model(torch.tensor([1])))


def test_an_embedding_is_built_dense(launch, new_store, tmp_path):
    def pair():
        new_store()
        return Job(launch.process(MITHRIL_REPLICAS="2", MITHRIL_REPLICA=replica) for replica in "01")

    job = pair()
    for process in job:
        process.start(embed, tmp_path / "run", sparse=True)
    # The other may hear of this one's fault before it meets its own, and then waits for a spare.
    first = eventually(lambda: next((process for process in job if process.has_replied()), None))
    with refused("with sparse=False"):
        first.result()
    job.kill()
    assert pair().call(embed, tmp_path / "run", sparse=False) == [[1, 2], [1, 2]]


class Holder:
    """Hides a module or a DTensor from the group."""

    def __init__(self, held):
        self.held = held

    def state_dict(self):
        return {"held": self.held.state_dict() if isinstance(self.held, nn.Module) else self.held}

    def load_state_dict(self, saved):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("advice", "follow", "find"),
    [
        ("under a key of its own", lambda holder: holder.held, lambda saved: saved),
        ("wrap the value in mc.Replicated", mc.Replicated, lambda saved: saved["held"]),
    ],
)
def test_a_dtensor_leaves_its_private_value(advice, follow, find):
    holder = Holder(shard_of(torch.arange(4.0), mesh_seen_by(0, [0]), [Shard(0)]))
    with refused(advice):
        train({"ema": holder})
    train({"ema": follow(holder)})
    assert_same(find(mc.load("run")["ema"]), torch.arange(4.0))


@pytest.mark.parametrize(
    ("advice", "follow"),
    [("wrap it in mc.Replicated", mc.Replicated), ("directly in the state", lambda holder: holder.held)],
)
def test_heavy_private_state_is_shared(new_store, advice, follow):
    def forward(model):
        holder.held.weight.detach().add_(1)
        return model(torch.ones(2))

    holder = Holder(nn.Embedding(3_000_000, 1).requires_grad_(False))
    with pytest.warns(mc.CheckpointWarning, match=advice):
        train({"ema": holder}, forward=forward)
    new_store()
    with warnings.catch_warnings(action="error", category=mc.CheckpointWarning):
        train({"ema": follow(holder)}, root="cured", forward=forward)
    saved = mc.load("cured")["ema"]
    assert_same(saved.get("held", saved)["weight"], holder.held.weight)


def test_a_stray_module_goes_in_the_state_and_a_skipped_update_is_committed():
    model, head = nn.Linear(2, 2), nn.Linear(2, 2)

    def run(state, commit):
        with mc.Checkpointer("run") as ckpt, mc.ReplicaGroup(ckpt, state) as job:
            return [step for step in job.steps(2) if commit and job.commit(model, head)]

    with refused("Put its module directly in the state"):
        run({"model": model, "rest": Holder(head)}, commit=True)
    with refused(r"commit and leave out optimizer.step\(\)"):
        run({"model": model, "head": head}, commit=False)
    assert run({"model": model, "head": head}, commit=True) == [1, 2]
    assert_same(mc.load("run", 2)["head"]["weight"], head.weight)


def test_nccl_is_set_up_as_the_warnings_say(monkeypatch):
    monkeypatch.setenv("NCCL_COMM_BLOCKING", "1")
    monkeypatch.setattr(settings.libnccl, "library", lambda: None)
    with pytest.warns(mc.CheckpointWarning, match="Put libnccl.so.2 on LD_LIBRARY_PATH"):
        settings.check_nccl()
    monkeypatch.setattr(settings.libnccl, "library", object)
    with pytest.warns(mc.CheckpointWarning, match="without NCCL_COMM_BLOCKING"):
        settings.check_nccl()
    monkeypatch.delenv("NCCL_COMM_BLOCKING")
    with warnings.catch_warnings(action="error"):
        settings.check_nccl()


def run_command(me, words):
    mithril(*words)


def test_a_store_is_started_where_none_answered(monkeypatch, launch):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        port = taken.getsockname()[1]
        with refused("a free port"):
            store.serve(port=port)
        with refused("Start one there with `mithril store --host") as caught:
            store.connect(f"127.0.0.1:{port}", 0)
    launch.process().start(run_command, re.search("`mithril (.*)`", str(caught.value))[1].split())
    monkeypatch.setenv("MITHRIL_STORE", f"127.0.0.1:{port}")
    assert train() == [1, 2]
