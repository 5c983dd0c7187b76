"""What every forked trainer does first."""

import gc
import os

import torch

from tests.support import slow_disks


def set_up_fork(environment):
    """`environment` takes the place of the one that was inherited."""
    gc.freeze()  # A collection would copy every page that this fork shares.
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    slow_disks.never_warn_of_them()
