"""With doubles for an unknown release of DeepSpeed. The real one is tested in tests/stacks/deepspeed."""

import sys
from types import ModuleType

import pytest
import torch
from torch import nn, optim

from mithril_ckpt.errors import CheckpointWarning, UnsupportedState
from tests.support.sameness import assert_same
from tests.support.saved_images import save

pytestmark = pytest.mark.filterwarnings("error::mithril_ckpt.CheckpointWarning")


class EngineDouble(nn.Module):
    __module__ = "deepspeed.runtime.engine"

    def __init__(self):
        super().__init__()
        self.module = nn.Linear(2, 2)
        self.optimizer = optim.SGD([torch.randn(6)])  # ZeRO steps one flat copy.


@pytest.mark.parametrize("held", [lambda model: model, nn.Module.state_dict])
def test_a_zero_3_model_is_refused_until_its_weights_are_gathered(monkeypatch, held):
    monkeypatch.setitem(sys.modules, "deepspeed", ModuleType("deepspeed_double"))
    model = nn.Linear(2, 2)
    gathered = {key: value.clone() for key, value in model.state_dict().items()}
    for parameter in model.parameters():
        parameter.ds_numel, parameter.data = parameter.numel(), torch.empty(0)
    with pytest.raises(UnsupportedState, match=r"\['weight'\] is empty, because DeepSpeed's ZeRO-3"):
        save({"model": held(model)})
    assert_same(save({"model": gathered}).load()["model"], gathered)
    save({"empty": nn.Parameter(torch.empty(0))})


def test_an_engine_is_named_until_its_optimizer_is_in_the_state():
    saved, live = EngineDouble(), EngineDouble()
    with pytest.warns(CheckpointWarning, match="only its weights are saved.*add the torch optimizer"):
        save({"engine": saved})
    with pytest.warns(CheckpointWarning, match=r"\['engine'\] is a DeepSpeed engine"):
        save({"engine": saved, "critic": live, "optim": live.optimizer})
    save({"engine": saved, "optim": saved.optimizer}).restore({"engine": live, "optim": live.optimizer})
    assert_same(*(one.optimizer.param_groups[0]["params"] for one in (live, saved)))
