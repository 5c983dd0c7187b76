"""Stops a Lightning fit on a signal, in place of Lightning's own handlers.

Its SIGTERM handler starts a broadcast that the other ranks do not expect, and raises in the middle of an
accumulation or a validation. Its handler for Slurm saves from wherever the signal finds the step.
"""

import signal
from functools import partial
from typing import NoReturn
from unittest.mock import patch

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import launchers
from lightning.pytorch.trainer.connectors import signal_connector
from lightning.pytorch.utilities import exceptions

from mithril_ckpt.checkpointer import Checkpointer
from mithril_ckpt.integrations.stopping import EXIT_STATUS, Stopper


class FitStopper(Stopper):
    """Listens from where Lightning would have installed its handlers, which is after the restore."""

    def __init__(self, checkpointer: Checkpointer, trainer: Trainer) -> None:
        cluster = trainer._accelerator_connector.cluster_environment
        requeues = isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue
        self._trainer, self._requeue_signal = trainer, cluster.requeue_signal if requeues else None
        any_rank = partial(trainer.strategy.reduce_boolean_decision, all=False)
        super().__init__(checkpointer, any_rank, self._requeue_signal)
        connector = trainer._signal_connector
        connector.received_sigterm = False
        listen = patch.object(connector, "register_signal_handlers", lambda: self.listen(trainer.global_step))
        self.enter_context(listen)

    def leave_fit(self) -> NoReturn:
        """Call this with the current step saved."""
        trainer = self._trainer
        self.finish(trainer.global_step)
        if isinstance(launcher := trainer.strategy.launcher, launchers._SubprocessScriptLauncher):
            launcher.procs.clear()  # Or it answers their exit status by sending SIGKILL to this process.
        if self._requeue_signal and self.was_signalled(self._requeue_signal):
            self._requeue(self._requeue_signal)
            trainer.strategy.barrier()  # srun may kill rank 0 as soon as another exits.
        trainer._signal_connector.received_sigterm = True
        raise exceptions.SIGTERMException(EXIT_STATUS)

    def _requeue(self, number: int) -> None:
        """Like Lightning, this leaves it to a script that has taken the signal for itself."""
        handler = self.earlier_handler(number)
        # Lightning's handler for SIGTERM calls the script's too, so that one must be handed the signal.
        if isinstance(handler, signal_connector._HandlersCompose) and number != signal.SIGTERM:
            self.forget(number)  # Or it would be called, and requeue the job again.
        elif handler not in (None, signal.SIG_DFL):
            return
        with patch.object(self._trainer, "save_checkpoint", lambda path: None):
            self._trainer._signal_connector._slurm_sigusr_handler_fn(number, None)
