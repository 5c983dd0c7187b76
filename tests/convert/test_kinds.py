"""Values with a class, on the routes that have no live state or that DCP stands in front of."""

import datetime
import io
import subprocess
import sys
import warnings
from argparse import Namespace
from contextlib import closing
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from omegaconf import OmegaConf
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh

import mithril_ckpt as mc
from mithril_ckpt.integrations.dcp import MithrilReader, MithrilWriter
from mithril_ckpt.integrations.torchft import Transport
from mithril_ckpt.state import codecs
from tests.integrations.precisions import eight_bit_adamw
from tests.support.commands import attempt, mithril, mithril_json, save_once
from tests.support.processes import Launcher
from tests.support.sameness import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
PATIENCE = datetime.timedelta(seconds=60)


class Phase(Enum):
    EARLY = 1
    LATE = 2


@dataclass
class Progress:
    phase: Phase
    sums: torch.Tensor


class Scaled(torch.Tensor):
    """A tensor that is made of two others."""

    def __new__(cls, codes, scale, rounding=None):
        made = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        made.codes, made.scale, made.rounding = codes, scale, rounding
        return made

    def __tensor_flatten__(self):
        return ["codes", "scale"], [self.rounding]

    @staticmethod
    def __tensor_unflatten__(inner, context, *_):
        return Scaled(inner["codes"], inner["scale"], *context)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        assert function is torch.ops.aten.is_pinned.default, function  # DCP's planner asks.
        return False

    def __repr__(self):
        return "Scaled()"


def standard(n):
    """Those whose classes are the standard library's."""
    (buffer := io.BytesIO(b"abc" * n)).seek(n)
    return {
        "args": Namespace(lr=n / 10, table=torch.full((2,), n / 2)),
        "day": datetime.date(2020, 1, n),
        "moment": datetime.datetime(2020, 1, n, tzinfo=datetime.UTC),
        "others": [datetime.timedelta(n), datetime.time(n), Path(f"/{n}"), range(n), frozenset({n})],
        "buffer": buffer,
    }


def own(n):
    return {
        "progress": Progress(Phase(n), torch.full((2,), float(n))),
        "scaled": Scaled(torch.full((3,), n, dtype=torch.int8), torch.tensor(n / 3)),
    }


def config(n):
    return {"config": OmegaConf.create({"size": n, "twice": "${size}"})}


def opened(value):
    """For `assert_same`, with the classes."""
    if isinstance(value, dict):
        return {key: opened(member) for key, member in value.items()}
    if isinstance(value, io.BytesIO):
        return io.BytesIO, value.getvalue(), value.tell()
    return (type(value), vars(value)) if isinstance(value, Namespace | Progress | Scaled) else value


def said(*args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mithril(*args)
    return [str(warning.message) for warning in caught if warning.category is mc.CheckpointWarning]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return save_once(tmp_path_factory.mktemp("kinds") / "run", standard(2) | own(2))


@pytest.fixture
def transport(monkeypatch):
    monkeypatch.setenv("MITHRIL_HOST", "127.0.0.1")
    made = Transport()
    yield made
    made.shutdown()


def sent(transport, state, step=1):
    transport.send_checkpoint([1], step, state, PATIENCE)
    return transport.recv_checkpoint(0, transport.metadata(), step, PATIENCE)


def test_the_transport_refuses_a_class_until_it_is_listed(transport):
    state = standard(2) | own(2) | config(2)
    for kinds in ([], [Progress], [Progress, Phase]):
        missing = [Progress, Phase, Scaled][len(kinds)].__name__
        advice = pytest.raises(mc.UnsupportedState, match=rf"add_safe_globals\(\[{missing}\]\)")
        with torch.serialization.safe_globals(kinds), advice:
            transport.send_checkpoint([1], 1, state, PATIENCE)
    with torch.serialization.safe_globals([Progress, Phase, Scaled]):
        assert_same(opened(sent(transport, state)), opened(state))


def test_a_receiver_without_the_class_or_the_codec_raises(transport, monkeypatch):
    with torch.serialization.safe_globals([Phase]):
        transport.send_checkpoint([1], 1, {"phase": Phase.LATE}, PATIENCE)
    with pytest.raises(mc.UnsupportedState, match=r"state\['phase'\] holds a Phase"):
        transport.recv_checkpoint(0, transport.metadata(), 1, PATIENCE)
    monkeypatch.setattr(codecs, "by_class", {})
    monkeypatch.setattr(codecs, "by_name", {})
    mc.register_codec(Phase, lambda phase: phase.value, Phase)
    transport.send_checkpoint([1], 2, {"phase": Phase.LATE}, PATIENCE)
    codecs.by_name.clear()
    with pytest.raises(mc.UnsupportedState, match="register_codec"):
        transport.recv_checkpoint(0, transport.metadata(), 2, PATIENCE)
    mc.register_codec(Phase, lambda phase: phase.value, Phase)
    assert transport.recv_checkpoint(0, transport.metadata(), 2, PATIENCE) == {"phase": Phase.LATE}


def test_the_transport_names_what_cannot_arrive_as_itself(transport):
    model, rounded = torch.nn.Linear(1, 1), Scaled(torch.ones(1), torch.ones(1), round)
    with pytest.warns(mc.CheckpointWarning, match=r"state\['model'\] is a Linear"):
        assert_same(sent(transport, {"model": model})["model"], model.state_dict())
    with pytest.raises(mc.UnsupportedState, match="Send its inner tensors"):
        sent(transport, {"w": rounded}, 2)
    assert_same(sent(transport, [rounded.codes, rounded.scale], 2), [rounded.codes, rounded.scale])


@pytest.mark.parametrize(
    "save", [dcp.save, lambda *args, **options: dcp.async_save(*args, **options).result()]
)
def test_the_dcp_adapter_takes_classes_from_the_state_that_it_fills(tmp_path, save):
    saved, state = ({"app": standard(n) | own(n) | config(n)} for n in (2, 1))
    with mc.Checkpointer(tmp_path / "run") as ckpt:
        save(saved, storage_writer=MithrilWriter(ckpt, 1))
        dcp.load(state, storage_reader=MithrilReader(ckpt))
    assert_same(opened(state), opened(saved))
    assert OmegaConf.to_container(state["app"]["config"]) == {"size": 2, "twice": "${size}"}


@pytest.mark.parametrize("kind", ["torch", "dcp"])
def test_an_export_keeps_standard_classes_and_names_the_others(tmp_path, root, kind):
    *loading, plain = said("export", root, tmp_path / "out", "--format", kind, "--dtype", "float16")
    assert plain.startswith("'progress', 'progress/phase', 'scaled' are exported as plain data")
    assert [text.endswith("weights_only=False.") for text in loading] == [True] * (kind == "torch")
    mithril("import", tmp_path / "out", tmp_path / "run", "--trust-pickle")
    loaded, expected = mc.load(tmp_path / "run"), standard(2)
    expected["args"].table = expected["args"].table.half()
    assert_same(opened({key: loaded[key] for key in expected}), opened(expected))
    assert_same(loaded["progress"], {"phase": "LATE", "sums": torch.full((2,), 2.0).half()})
    assert_same(loaded["scaled"]["tensors"]["scale"], torch.tensor(2 / 3))


def test_torchaos_tensors_stay_themselves_in_a_process_that_has_not_imported_it(tmp_path):
    weight = torch.nn.Parameter(torch.randn(64, 64))
    optimizer = eight_bit_adamw([weight])
    weight.grad = torch.randn(64, 64)
    optimizer.step()
    moment = optimizer.state[weight]["exp_avg"]
    root = save_once(tmp_path / "run", {"moments": [moment]})
    for arguments in (("export", root, "out.pt"), ("import", "out.pt", "back")):  # With torchao not imported.
        subprocess.run([sys.executable, "-m", "mithril_ckpt", *arguments], cwd=tmp_path, check=True)
    for state in (torch.load(tmp_path / "out.pt"), mc.load(tmp_path / "back")):
        assert type(state["moments"][0]) is type(moment)
        assert_same(state["moments"][0].dequantize(), moment.dequantize())
    script = "import mithril_ckpt as mc; print(type(mc.load('run')['moments'][0]).__name__)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"OptimState8bit\n"


def test_a_key_reaches_into_an_object(tmp_path, root):
    for name, key, value in (
        ("a", "args/table", torch.ones(2)),
        ("b", "scaled/tensors/scale", torch.tensor(2 / 3)),
    ):
        assert said("export", root, tmp_path / f"{name}.pt", "--key", key) == []
        assert_same(torch.load(tmp_path / f"{name}.pt"), value)


def test_a_torch_file_that_import_will_refuse_says_what_to_do(tmp_path):
    root = save_once(tmp_path / "run", config(2))
    (warning,) = said("export", root, tmp_path / "out.pt")
    assert "weights_only=False" in warning and "takes --format dcp" in warning
    assert torch.load(tmp_path / "out.pt", weights_only=False) == config(2)
    assert "omegaconf" in attempt("import", tmp_path / "out.pt", tmp_path / "imported").err
    assert "resolves" in said("export", root, tmp_path / "dcp", "--format", "dcp")[0]
    mithril("import", tmp_path / "dcp", tmp_path / "imported", "--trust-pickle")
    assert mc.load(tmp_path / "imported") == {"config": {"size": 2, "twice": 2}}


@pytest.mark.parametrize("kind", ["safetensors", "zarr"])
def test_formats_of_tensors_name_the_rest(tmp_path, root, kind):
    left, parts = said("export", root, tmp_path / "out", "--format", kind)
    assert left.startswith("'args/lr', 'day', 'moment', 'others/0',") and parts.startswith("'scaled' are")
    if kind == "safetensors":
        names = {"args.table", "progress.sums", "scaled.tensors.codes", "scaled.tensors.scale"}
        assert set(load_file(tmp_path / "out/model.safetensors")) == names


def test_open_zarr_and_inspect_show_the_parts(root):
    assert mc.open_zarr(root)["scaled/tensors/codes"][...].tolist() == [2, 2, 2]
    found = mithril_json("inspect", root)
    classes = {one["name"]: one["class"].rpartition(":")[2] for one in found["objects"]}
    assert classes == {"args": "Namespace", "progress": "Progress", "scaled": "Scaled"}
    shown = mithril("inspect", root)
    assert all(text in shown for text in ("Phase.LATE", "2020-01-02", "<bytes_io>", ":Scaled"))


def _sharded(seed, steps):
    torch.manual_seed(seed)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    weight = torch.nn.Parameter(distribute_tensor(torch.randn(64, 256), mesh, [Shard(0)]))
    optimizer = eight_bit_adamw([weight])
    for _ in range(steps):
        _step(weight, optimizer)
    return weight, optimizer


def _step(weight, optimizer):
    weight.grad = weight.detach().sin()
    optimizer.step()
    return weight.detach().to_local().numpy().tobytes()


def _through_each_route(me, root):
    weight, optimizer = _sharded(0, 2)
    moment = optimizer.state[weight]["exp_avg"]
    assert isinstance(moment, DTensor) and type(moment._local_tensor).__name__ == "OptimState8bit"
    state, fresh = {"w": weight.detach(), "optim": optimizer.state_dict()}, [_sharded(1, 0), _sharded(1, 0)]
    transport = Transport(weight.device_mesh)
    with torch.serialization.safe_globals([Progress]):
        received = sent(transport, Progress(None, state)).sums
    transport.shutdown()
    loaded = {"w": torch.empty_like(weight), "optim": fresh[1][1].state_dict()}
    with mc.Checkpointer(root) as ckpt:
        dcp.save(state, storage_writer=MithrilWriter(ckpt, 1))
        dcp.load(loaded, storage_reader=MithrilReader(ckpt))
    for (new_weight, new_optimizer), given in zip(fresh, (received, loaded), strict=True):
        new_weight.detach().copy_(given["w"])
        new_optimizer.load_state_dict(given["optim"])
    return {_step(*pair) for pair in [(weight, optimizer), *fresh]}


def test_shards_that_are_tensor_subclasses(tmp_path):
    root = tmp_path / "run"
    with closing(Launcher()) as launcher:
        job = launcher.job("aa", MITHRIL_HOST="127.0.0.1")
        assert list(map(len, job.call(_through_each_route, root))) == [1, 1]
    moments = "'optim/state/0/exp_avg', 'optim/state/0/exp_avg_sq' are "
    assert f"{moments}left out" in said("export", root, tmp_path / "out.safetensors")[-1]
    assert not any("exp_avg" in name for name in load_file(tmp_path / "out.safetensors"))
    with pytest.warns(mc.CheckpointWarning, match=f"{moments}left out"):
        assert list(mc.open_zarr(root)["optim/state/0"]) == ["step"]
    stored = {one["name"]: one["stored"] for one in mithril_json("inspect", root)["tensors"]}
    assert (stored["w"], stored["optim/state/0/exp_avg/tensors/codes"]) == ("sharded", "one shard")
    assert said("export", root, tmp_path / "out.pt") == []
    assert torch.load(tmp_path / "out.pt")["optim"]["state"][0]["exp_avg"].codes.shape == (64, 256)
    assert f"{moments}exported as lists" in said("export", root, tmp_path / "dcp", "--format", "dcp")[-1]
    mithril("import", tmp_path / "dcp", tmp_path / "back", "--trust-pickle")
    shards = mc.load(tmp_path / "back")["optim"]["state"][0]["exp_avg"]
    assert [(one["patches"][0][0], one["local"]["tensors"]["codes"].shape) for one in shards] == [
        ((0, 0), (32, 256)),
        ((32, 0), (32, 256)),
    ]
    part = "optim/state/0/exp_avg"
    assert "the key above" in attempt("export", root, tmp_path / "part.pt", "--key", f"{part}/tensors").err
    assert said("export", root, tmp_path / "part.pt", "--key", part) == []
