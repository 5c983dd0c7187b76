"""`overlap=True` never stores a torn step."""

from collections import OrderedDict

import pytest
import torch

import mithril_ckpt as mc
from tests.support.runs import NEVER, committed


def big_run(**optimizer_options):
    """Large enough that an optimizer that did not wait would overtake the copy."""
    model = torch.nn.Linear(2000, 2000)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0, **optimizer_options)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    return model, optimizer, {"model": model, "optim": optimizer, "seen": torch.zeros(1)}


@pytest.mark.parametrize("fused", [False, True])
def test_the_optimizer_waits_for_the_copy_and_the_rest_is_copied_at_once(tmp_path, fused):
    model, optimizer, state = big_run(fused=fused)
    expected = {}
    with mc.Checkpointer(tmp_path, overlap=True) as ckpt:
        for step in (1, 2, 3):
            optimizer.step()
            expected[step] = model.weight.detach().clone()
            ckpt.save(step, state)
            state["seen"] += 1
        optimizer.step()
    assert not optimizer._optimizer_step_pre_hooks
    for step, weight in expected.items():
        saved = mc.load(tmp_path, step)
        assert torch.equal(saved["model"]["weight"], weight)
        assert saved["seen"].item() == step - 1
        assert saved["optim"]["state"]["weight"]["step"].item() == step


@pytest.mark.parametrize("takes_hooks", [False, True])
def test_a_wrapper_whose_hook_would_never_run_gets_no_overlap(tmp_path, takes_hooks):
    model, inner, state = big_run(fused=True)

    class LookaheadDouble(torch.optim.Optimizer):
        def __init__(self):
            self.param_groups, self.state, self.state_dict = inner.param_groups, inner.state, inner.state_dict
            if takes_hooks:
                self._optimizer_step_pre_hooks = OrderedDict()

        def step(self):
            inner.step()

    state["optim"], expected = LookaheadDouble(), model.weight.detach().clone()
    with mc.Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.save(1, state)
        model.weight.detach()[-1].zero_()  # Even a write that is noticed comes too late to matter.
        state["optim"].step()
    assert torch.equal(mc.load(tmp_path)["model"]["weight"], expected)


class EagerDouble(torch.optim.SGD):
    """Like a sharpness-aware optimizer, it writes before it calls its closure."""

    def step(self, closure):
        self.param_groups[0]["params"][0].data.add_(1)
        closure()


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, EagerDouble])
def test_a_closure_overlaps_the_copy_if_the_optimizer_calls_it_first(tmp_path, kind, by_name):
    model, _, state = big_run()
    optimizer = state["optim"] = kind(model.parameters(), lr=1.0)
    expected, guarded = model.weight.detach().clone(), []

    def closure():
        guarded.append(ckpt.stats()["copy_wait_seconds"] > 0)
        return 7

    with mc.Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.save(1, state)
        loss = optimizer.step(closure=closure) if by_name else optimizer.step(closure)
    assert (guarded, loss) == (([False], 7) if kind is torch.optim.AdamW else ([True], None))
    assert torch.equal(mc.load(tmp_path)["model"]["weight"], expected)


def test_another_write_drops_the_step_unless_it_waits(tmp_path):
    model, optimizer, state = big_run()
    with mc.Checkpointer(tmp_path, overlap=True) as ckpt, torch.no_grad():
        optimizer.step()
        ckpt.save(1, state).wait_copied()
        model.weight.zero_()
        torn = ckpt.save(2, state)
        model.weight.add_(1)
        optimizer.step()
        with pytest.warns(mc.CheckpointWarning, match=r"step 2 .* was dropped.*weight.*wait_copied"):
            handle = ckpt.save(3, state)
        with pytest.raises(mc.SnapshotDropped, match="weight"):
            torn.wait()
        while not handle.done("remote"):
            pass
        assert ckpt.stats()["dropped"] == 1
    assert committed(tmp_path) == [1, 3]


@pytest.mark.filterwarnings("ignore:step . .* was dropped")
def test_a_loop_that_tears_every_step_is_stopped(tmp_path):
    model, _, state = big_run()
    with (
        pytest.raises(mc.SnapshotDropped, match="3 steps in a row"),
        mc.Checkpointer(tmp_path, overlap=True) as ckpt,
    ):
        for step in range(1, 10):
            ckpt.save(step, state)
            model.bias.detach().add_(1)
    assert step == 4


def test_close_stores_the_last_good_step_and_says_that_the_newest_is_lost(tmp_path):
    model, _, state = big_run()
    ckpt = mc.Checkpointer(tmp_path, overlap=True, remote_every=NEVER)
    ckpt.save(1, state)
    ckpt.save(2, state)
    model.bias.detach().add_(1)
    with pytest.raises(mc.SnapshotDropped, match="step 2"):
        ckpt.close()
    assert committed(tmp_path) == [1]
