"""`FrozenBase` of both kinds on one rank: where it may stand, and what a broken promise says."""

import dataclasses
import warnings
import weakref
from contextlib import nullcontext
from itertools import count

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import mithril_ckpt as mc
from mithril_ckpt.integrations.dcp import MithrilReader, MithrilWriter
from mithril_ckpt.save import frozen_base
from mithril_ckpt.state import declared
from tests.state.frozen_models import Tuned, contents, train

pytestmark = pytest.mark.filterwarnings("error::mithril_ckpt.errors.CheckpointWarning")
either = pytest.mark.parametrize("store", [True, False])
SLICE = 1 << 20  # Elements of float32.


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    with mc.Checkpointer(root) as ckpt:
        yield ckpt, root, count(1)


class Run:
    """The module's one Checkpointer, since starting an agent takes longer than any of these tests."""

    def __init__(self, ckpt, root, steps):
        self.ckpt, self.root, self.steps, self.restore = ckpt, root, steps, ckpt.restore

    def save(self, state, **options):
        self.ckpt.save(step := next(self.steps), state, **options).wait()
        return step


@pytest.fixture
def run(opened, monkeypatch):
    monkeypatch.setattr(frozen_base, "_SECONDS_PER_SLICE", 1e9)  # One slice at each save, however slow.
    run = Run(*opened)
    run.save({})  # So that the last test's base is not this one's.
    return run


@dataclasses.dataclass
class Holder:
    model: object


PLACES = {
    "bare": lambda base: base,
    "nested": lambda base: {"a": [(base, 1)]},
    "dataclass": Holder,
    "per rank": mc.PerRank,
    "replicated": mc.Replicated,
}


@either
@pytest.mark.parametrize("place", PLACES)
def test_it_stands_wherever_a_module_does(run, store, place):
    def job(seed, declare):
        model = Tuned(base=seed * store, seed=seed)
        optimizer = torch.optim.AdamW(model.parameters())
        return model, {"model": PLACES[place](declare(model)), "optim": optimizer}

    model, state = job(0, lambda model: mc.FrozenBase(model, store))
    for _ in range(2):
        train(model, state["optim"])
        run.save(state)
    train(model, state["optim"])
    for declare in (
        lambda model: model,
        mc.FrozenBase,
        lambda model: mc.FrozenBase(torch.compile(model, backend="eager"), store=False),
    ):
        fresh, state = job(1, declare)
        assert run.restore(state).skipped == []
        train(fresh, state["optim"])
        assert contents(fresh) == contents(model)


@either
def test_it_takes_merged_stages_and_is_as_strict_as_a_module(run, store):
    def stages(model):
        return mc.Merged([nn.ModuleDict({name: model.get_submodule(name)}) for name in ("fc", "adapter")])

    model, fresh = Tuned(), Tuned(base=int(store), seed=1)
    run.save({"model": mc.FrozenBase(stages(model), store)})
    run.restore({"model": mc.FrozenBase(stages(fresh), store)})
    assert (contents(fresh.fc), contents(fresh.adapter)) == (contents(model.fc), contents(model.adapter))
    with pytest.raises(mc.StateMismatch, match=r"adapter.weight'\] is in the checkpoint, but not in the"):
        run.restore({"model": mc.FrozenBase(nn.ModuleDict({"fc": fresh.fc}), store)})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({},), "not a dict"),
        ((mc.Merged([torch.optim.SGD(nn.Linear(1, 1).parameters())]),), "not a SGD"),
        ((nn.Linear(1, 1), "no"), "True or False"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(mc.InvalidArgument, match=message):
        mc.FrozenBase(*arguments)


@either
def test_the_dcp_adapters_take_it(run, store):
    model, fresh = Tuned(), Tuned(base=int(store), seed=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        for save in (dcp.save, lambda *args, **kwargs: dcp.async_save(*args, **kwargs).result()):
            writer = MithrilWriter(run.ckpt, next(run.steps))
            save({"app": {"model": mc.FrozenBase(model, store)}}, storage_writer=writer)
        state = {"app": {"model": (base := mc.FrozenBase(fresh, store))}}
        dcp.load(state, storage_reader=MithrilReader(run.ckpt))
        assert contents(fresh) == contents(model) and state["app"]["model"] is base
        dcp.load({"app": {"model": fresh.state_dict()}}, storage_reader=MithrilReader(run.ckpt))
    assert contents(fresh) == contents(model)


def test_classes_are_found_through_it(run):
    @dataclasses.dataclass
    class Settings:
        rank: int

    model = Tuned()
    model.settings = Settings(1)
    run.save({"model": mc.FrozenBase(model), "best": Settings(2)})
    run.restore(state := {"model": mc.FrozenBase(model), "best": None})
    assert state["best"] == Settings(2)


def test_a_wrong_base_is_refused_before_anything_is_written(run):
    model = Tuned()
    run.save({"model": mc.FrozenBase(model, store=False), "count": 7})
    for name in ("embed.weight", "fc.bias", "strided", "scale", "codes"):
        other = Tuned(seed=1)
        target = other.get_parameter(name).data
        target[(-1,) * target.ndim] += 1
        before, state = contents(other), {"count": 0, "model": other}
        with pytest.raises(
            mc.StateMismatch, match=rf"nothing was written: state\['model'\]\['{name}'\] differs"
        ):
            run.restore(state)
        assert contents(other) == before and state["count"] == 0
    with pytest.warns(mc.CheckpointWarning, match="codes.*differs from the frozen base"):
        assert run.restore(state, strict=False).skipped == ["model['codes']"]
    assert contents(other.adapter) == contents(model.adapter) and contents(other)["codes"] == before["codes"]
    with pytest.raises(mc.StateMismatch, match="only a live tensor can supply"):
        run.restore({"model": None})
    with pytest.raises(mc.StateMismatch, match="is float64, but float32 was saved"):
        run.restore({"model": Tuned().double()})


def test_nothing_else_in_a_restore_writes_to_a_base_that_is_not_stored(run):
    class Clearing(Tuned):
        def load_state_dict(self, state):
            nn.init.zeros_(self.fc.weight)
            return super().load_state_dict(state)

    model, fresh = Clearing(), Clearing(seed=1)
    run.save({"best": torch.ones(16), "model": mc.FrozenBase(model, store=False)})
    run.restore(state := {"best": fresh.fc.bias.detach(), "model": mc.FrozenBase(fresh, store=False)})
    assert contents(fresh) == contents(model) and torch.equal(state["best"], torch.ones(16))


def test_a_load_hook_may_rename_keys_beside_a_base_that_is_not_stored(run):
    def rename(module, state, *_):
        for name in ("weight", "bias"):
            state[f"renamed.{name}"] = state.pop(f"adapter.{name}")

    model, fresh = Tuned(), Tuned(seed=1)
    fresh.renamed = fresh._modules.pop("adapter")
    fresh.register_load_state_dict_pre_hook(rename)
    run.save({"model": mc.FrozenBase(model, store=False)})
    run.restore({"model": fresh})
    assert contents(fresh.renamed) == contents(model.adapter) and contents(fresh.fc) == contents(model.fc)


def test_a_tensor_that_the_state_also_holds_elsewhere_is_stored(run):
    model = Tuned()
    with pytest.warns(mc.CheckpointWarning, match=r"stored in spite of store=False, since state\['copy'\]"):
        run.save({"model": mc.FrozenBase(model, store=False), "copy": model.fc.weight})
    run.restore(state := {"copy": None})
    assert torch.equal(state["copy"], model.fc.weight)
    run.save({})
    run.save({"model": mc.FrozenBase(model, store=False), "copy": mc.FrozenBase(model.fc, store=False)})
    with pytest.raises(mc.StateMismatch, match=r"\['copy'\]\['weight'\] differs"):
        run.restore({"copy": Tuned(base=1).fc})


def test_both_kinds_share_a_state_and_fingerprints_are_taken_once(run, monkeypatch):
    taken, real = [], declared.fingerprint
    monkeypatch.setattr(declared, "fingerprint", lambda *args: taken.append(args) or real(*args))
    student, teacher = Tuned(base=5), Tuned(base=6)
    optimizer = torch.optim.AdamW(student.parameters())
    state = {
        "student": mc.FrozenBase(student, store=False),
        "teacher": mc.FrozenBase(teacher),
        "o": optimizer,
    }
    run.ckpt.reserve(state)
    assert len(taken) == 7
    for _ in range(3):
        run.save(state)
        train(student, optimizer)
        run.save(state)
        run.restore(state)
    assert len(taken) == 7
    run.restore(fresh := {"student": Tuned(base=5, seed=1), "teacher": Tuned(base=7, seed=1)})
    assert (contents(fresh["student"]), contents(fresh["teacher"])) == (contents(student), contents(teacher))


def layers():
    """Four slices of the rolling check, one in each."""
    torch.manual_seed(0)
    return nn.ParameterList(torch.rand(SLICE) for _ in range(4)).requires_grad_(False)


def swap(parameter):
    parameter.data = parameter.data + 1


@either
@pytest.mark.parametrize("write", [lambda parameter: parameter.add_(1), swap])
def test_a_write_that_torch_sees_is_found_at_the_next_save(run, store, write):
    state = {"model": mc.FrozenBase(model := layers(), store)}
    run.save(state)
    model[0].data = model[0].data.clone()  # These two change nothing.
    model[1].mul_(1)
    run.save(state)
    write(model[2])
    with pytest.raises(
        mc.StateMismatch, match=r"state\['model'\]\['2'\] has changed.*This step was not saved"
    ):
        run.save(state)
    run.save(state)
    run.restore({"model": (fresh := layers() if store else model)})
    assert contents(fresh) == contents(model)


@either
def test_new_values_at_the_old_address_are_found_at_the_next_save(run, store):
    def transpose(parameter):
        parameter.data = parameter.data.t()

    def reallocate(parameter):
        """A double of an allocator that hands out the memory that has just been freed."""
        parameter.data = torch.from_numpy(memory)
        memory[:] += 1

    for write in (transpose, reallocate):
        model, memory = layers(), torch.rand(64, 64).numpy()
        model.append(last := nn.Parameter(torch.from_numpy(memory), requires_grad=False))
        run.save({})
        run.save(state := {"model": mc.FrozenBase(model, store)})
        for _ in range(6):  # So that the rolling check is not what finds it.
            before = last.data_ptr(), last._version
            write(last)
            assert (last.data_ptr(), last._version) == before
            with pytest.raises(mc.StateMismatch, match=r"\['4'\] has changed"):
                run.save(state)
            run.save(state)


@either
@pytest.mark.parametrize("index", range(4))
def test_a_durable_save_checks_all_of_the_base(run, store, index):
    run.save(state := {"model": mc.FrozenBase(model := layers(), store)})
    run.save(state)
    run.save(state, durable=True)
    model[index].data[-1] += 1
    with pytest.raises(mc.StateMismatch, match=rf"\['{index}'\] has changed.*No saved step is stale"):
        run.save(state, durable=True)


@either
@pytest.mark.parametrize("ending", ["written", "unchanged", "dropped"])
def test_close_checks_what_no_save_has_and_keeps_no_base_alive(tmp_path, monkeypatch, store, ending):
    monkeypatch.setattr(frozen_base, "_SECONDS_PER_SLICE", 1e9)
    model, ckpt = layers(), mc.Checkpointer(tmp_path)
    ckpt.save(1, {"model": mc.FrozenBase(model, store)})
    model[3].data[-1] += ending != "unchanged"
    ckpt.save(2, {"model": mc.FrozenBase(model, store)}).wait()
    if ending == "dropped":
        memory = weakref.ref(model[3].untyped_storage())
        del model
        assert memory() is None
    told = r"\['3'\] has changed.* before the last save: Step 2 may hold the old.*`mithril rollback`"
    with pytest.warns(mc.CheckpointWarning, match=told) if ending == "written" else nullcontext():
        ckpt.close()


@either
@pytest.mark.parametrize("index", range(4))
def test_a_write_through_data_is_found_in_a_round_and_every_stale_step_is_named(run, store, index):
    state = {"model": mc.FrozenBase(model := layers(), store)}
    saved = [run.save(state) for _ in range(4)]
    model[index].data[-1] += 1
    with pytest.raises(mc.StateMismatch) as error:
        for _ in range(4):
            saved.append(run.save(state))
    held = "the old values" if store else "the old values' fingerprint"
    assert f"['{index}'] has changed" in str(error.value)
    assert f"Steps {saved[-3]} to {saved[-1]} may hold {held};" in str(error.value)


@either
def test_neither_a_restore_of_other_keys_nor_unfreezing_hides_a_write(run, store):
    for between in (lambda: run.restore({"count": 0}), lambda: model[0].requires_grad_()):
        state = {"model": mc.FrozenBase(model := layers(), store), "count": 1}
        run.save({})
        _, last = run.save(state), run.save(state)
        model[1].data[0] += 1
        model[2].data[0] += 1
        with pytest.raises(mc.StateMismatch, match=rf"and 1 more have changed.* Steps? {last} "):
            for _ in range(4):
                between()
                run.save(state)


@either
def test_a_restore_of_other_keys_does_not_excuse_a_write_that_torch_sees(run, store):
    run.save(state := {"model": mc.FrozenBase(model := layers(), store), "count": 1})
    model[3].add_(1)
    run.restore({"count": 0})
    with pytest.raises(mc.StateMismatch, match=r"\['3'\] has changed"):
        run.save(state)


def test_a_later_restore_of_other_keys_keeps_what_the_first_has_checked(run):
    run.save({"model": mc.FrozenBase(Tuned(), store=False), "count": 1})
    run.restore(state := {"model": mc.FrozenBase(model := Tuned(), store=False)})
    run.restore({"count": 0})
    model.fc.bias.add_(1)
    with pytest.raises(mc.StateMismatch, match=r"fc.bias'\] has changed"):
        run.save(state)


@pytest.mark.parametrize("saved_while_training", [False, True])
def test_what_was_trained_and_then_frozen_is_stored_across_restarts(tmp_path, saved_while_training):
    def job():
        model = Tuned()
        optimizer = (torch.optim.SGD if saved_while_training else torch.optim.AdamW)(model.parameters())
        return model, {"model": mc.FrozenBase(model, store=False), "optim": optimizer}

    told = r"\['adapter.weight'\] and 1 more are stored once in spite of store=False"
    model, state = job()
    with mc.Checkpointer(tmp_path, keep=1) as ckpt:
        train(model, state["optim"])
        if saved_while_training:
            ckpt.save(1, state)
        model.adapter.requires_grad_(False)
        with pytest.warns(mc.CheckpointWarning, match=told):
            ckpt.save(2, state)
        ckpt.save(3, state)
    fresh, state = job()
    fresh.adapter.requires_grad_(False)
    with mc.Checkpointer(tmp_path, keep=1) as ckpt:
        ckpt.restore(state)
        with pytest.warns(mc.CheckpointWarning, match=told):
            ckpt.save(4, state)
    mc.load_into({"model": (last := Tuned())}, tmp_path, 4)
    assert contents(last) == contents(model) != contents(Tuned())
    with pytest.warns(mc.CheckpointWarning, match="left out"):
        assert "fc.weight" not in mc.load(tmp_path)["model"]


def test_a_base_that_a_restore_has_filled_stays_stored(run):
    run.save({"model": Tuned(base=1)})
    run.restore(state := {"model": mc.FrozenBase(Tuned(), store=False)})
    with pytest.raises(mc.CheckpointWarning, match="in spite of store=False"):  # Warnings are errors here.
        run.save(state)
    step = run.save(state)
    mc.load_into({"model": (fresh := Tuned())}, run.root, step)
    assert contents(fresh) == contents(Tuned(base=1))


def test_a_restore_may_change_a_stored_base_and_must_find_one_that_is_not(run):
    state = {"model": mc.FrozenBase(model := Tuned())}
    first = run.save({"model": Tuned(base=1)})
    run.save(state)
    run.restore(state, first)
    run.save(state)
    run.restore({"model": (fresh := Tuned(base=2))})
    assert contents(fresh) == contents(model) == contents(Tuned(base=1))

    run.save({})
    run.save({"model": mc.FrozenBase(model, store=False)})
    run.save({"model": mc.FrozenBase(fresh, store=False)})
    run.restore(state := {"model": mc.FrozenBase(model, store=False)})
    model.fc.bias.add_(1)
    with pytest.raises(mc.StateMismatch, match=r"fc.bias'\] has changed.*store=True"):
        run.save(state)


@either
def test_parameters_are_unfrozen_step_by_step(run, store):
    model = Tuned()
    state = {"model": mc.FrozenBase(model, store), "optim": torch.optim.AdamW(model.parameters())}
    for parameter in (model.fc.bias, model.fc.weight, model.embed.weight):
        run.save(state)
        parameter.requires_grad_()
        train(model, state["optim"])
        run.save(state)
        run.restore({"model": mc.FrozenBase(fresh := Tuned(seed=1), store)})
        assert contents(fresh) == contents(model)


def with_bitsandbytes(base):
    from bitsandbytes.nn import Linear4bit

    torch.manual_seed(base)
    return nn.Sequential(Linear4bit(128, 64, quant_type="nf4").to("cpu"), nn.Linear(64, 2))


def with_torchao(base):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    torch.manual_seed(base)
    model = nn.Sequential(nn.Linear(128, 64), nn.Linear(64, 2))
    quantize_(model[0], Int8WeightOnlyConfig())
    return model


@either
@pytest.mark.parametrize("build", [with_bitsandbytes, with_torchao])
def test_a_quantized_base_is_declared_with_its_scales(run, store, build):
    model, fresh, batch = build(0), build(int(store)), torch.randn(3, 128)
    nn.init.zeros_(fresh[1].weight)
    for _ in range(2):
        run.save(state := {"model": mc.FrozenBase(model, store)})
    run.restore({"model": mc.FrozenBase(fresh, store)})
    assert torch.equal(fresh(batch), model(batch))
    run.save(state)
    weight = model[0].weight
    (weight.scale if build is with_torchao else weight.quant_state.absmax).data.view(-1)[0] += 1
    with pytest.raises(mc.StateMismatch, match=r"0.weight.*(scale|absmax).* has changed"):
        run.save(state)
    if not store:
        with pytest.raises(mc.StateMismatch, match=r"0.weight.*(scale|absmax).* differs"):
            run.restore(state)
        with pytest.warns(mc.CheckpointWarning, match="left out"):
            assert not {"0.weight", "0.weight.absmax"} & mc.load(run.root)["model"].keys()
