"""Keeps Lightning's own load of schedulers and optimizers from undoing `hyperparameters` and `strict`."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from lightning.pytorch import Trainer

from mithril_ckpt.integrations.resume_options import ResumeOptions
from mithril_ckpt.restore.planning.hyperparameters import Hyperparameters, Source, load_scheduler
from mithril_ckpt.restore.planning.scripts import note_built
from mithril_ckpt.state.optimizers import unwrap


def note_settings(trainer: Trainer) -> None:
    """Before training or a load changes them. A later start compares its script with these."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    note_built({"optim": list(trainer.optimizers), "sched": schedulers})


@contextmanager
def keeping_settings(
    trainer: Trainer, checkpoint: Mapping[str, Any], resume: ResumeOptions
) -> Iterator[None]:
    """Around `restore_training_state`, which loads an optimizer only if a hook has edited its state."""
    settles = []
    if resume.hyperparameters == "live":
        chosen = Hyperparameters(is_live=True, strict=True, warns=False)
        for number, optimizer in enumerate(trainer.optimizers[: len(checkpoint.get("optimizer_states", ()))]):
            for real in unwrap(optimizer):
                sources = [Source(at, None) for at in range(len(real.param_groups))]
                settles.append(chosen.plan(("optim", number), real, sources, len(sources)))
    with ExitStack() as stack:
        for config in trainer.lr_scheduler_configs:
            loader = SimpleNamespace(load_state_dict=partial(load_scheduler, config.scheduler))
            stack.enter_context(patch.object(config, "scheduler", loader))
        yield
    for settle in settles:
        settle()
