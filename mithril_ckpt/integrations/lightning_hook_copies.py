"""A step's weights and optimizers as Lightning's load hooks expect them, and what the hooks made of them."""

from collections import OrderedDict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch import LightningModule
from torch.nn import Module

from mithril_ckpt._native import crc32c
from mithril_ckpt.errors import warn
from mithril_ckpt.restore.planning.unstored import NOT_STORED, ChecksLater
from mithril_ckpt.state.modules import ModuleSurvey, metadata_of
from mithril_ckpt.state.tensors import PLAIN

SCALARS = (type(None), bool, int, float, str)


class SavedWeights(ChecksLater):
    """Takes a module's saved weights, whatever their keys and shapes, and leaves the module alone."""

    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self.saved: Any = None

    def state_dict(self) -> dict[str, Any]:
        """Copies of the tensors that a restore could not make by itself."""
        canonical = ModuleSurvey(self._module).canonical
        return {
            canonical(key): value.clone()
            for key, value in self._module.state_dict().items()
            if torch.is_tensor(value) and type(value) not in PLAIN and not torch.nn.parameter.is_lazy(value)
        }

    def load_state_dict(self, saved: Any) -> None:
        saved.update({key: value.cpu() for key, value in saved.items() if type(value) in PLAIN})
        canonical = ModuleSurvey(self._module).canonical
        live = {canonical(key): value for key, value in self._module.state_dict().items()}
        for key in [key for key, value in saved.items() if value is NOT_STORED]:
            if key in live:
                saved[key] = live[key]
            else:  # The module may get it later.
                del saved[key]
        self.saved = saved


def under_live_names(weights: Mapping[str, Any], module: LightningModule) -> Mapping[str, Any]:
    """A step's keys lack what `torch.compile` and other wrappers add."""
    canonical, live = ModuleSurvey(module).canonical, module.state_dict()

    def renamed(saved: Mapping[str, Any], like: Mapping[str, Any]) -> OrderedDict[str, Any]:
        names = {canonical(key): key for key in like}
        return OrderedDict((names.get(canonical(key), key), value) for key, value in saved.items())

    named = renamed(weights, live)
    vars(named)["_metadata"] = renamed(metadata_of(weights), metadata_of(live))
    return named


def lenient_loads(filled_later: Module | None) -> AbstractContextManager[Any]:
    """`strict=False` for the modules that Lightning and its callbacks load, such as an averaged model.

    What `filled_later` lacks is named by the restore that fills it.
    """
    original = Module.load_state_dict

    def load(module: Module, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(module, *args, **kwargs)
        except RuntimeError as error:  # torch raises this one after it has loaded all that fits.
            if not str(error).startswith("Error(s) in loading state_dict"):
                raise
            if module is not filled_later:
                warn(f"strict=False left out what does not match. {' '.join(str(error).split())}")
            return None

    return patch.object(Module, "load_state_dict", load)


def by_position(saved: Any) -> Any:
    """An optimizer's state as its own `state_dict` gives it."""
    if not isinstance(saved, dict) or not saved.keys() >= {"state", "param_groups"}:
        return saved
    names = [name for group in saved["param_groups"] for name in group["params"]]
    numbers = {name: number for number, name in enumerate(names)}
    states = {numbers.get(name, name): state for name, state in saved["state"].items()}
    groups = [group | {"params": [numbers[n] for n in group["params"]]} for group in saved["param_groups"]]
    return saved | {"state": states, "param_groups": groups}


def fingerprint(value: Any) -> Any:
    """Differs after any edit. A write through `.data` does not count as a tensor's new version."""
    if isinstance(value, Mapping):
        return {key: fingerprint(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(fingerprint, value))
    if not torch.is_tensor(value):
        return value if type(value) in SCALARS else id(value)
    if type(value) not in PLAIN or value.layout is not torch.strided or value.is_quantized or value.is_meta:
        return id(value), value._version
    data = value.detach().cpu().resolve_conj().contiguous().view(-1)
    return value.dtype, value.shape, data.numel() and crc32c(data.view(torch.uint8).numpy().data)
