"""The code that reads a device's tensors is plain torch, so it can be run on the host's."""

from contextlib import contextmanager
from unittest import mock

import torch

from mithril_ckpt.state import host_bytes


@contextmanager
def host_as_device():
    """Gives a list that gets the size of each transfer to the host."""
    transfers, threads = [], torch.get_num_threads()

    def transfer(tensor):
        transfers.append(tensor.nbytes)
        return tensor.clone()

    torch.set_num_threads(1)  # Waking the others for each small batch is slow on a busy machine.
    try:
        with (
            mock.patch.object(host_bytes, "is_on_host", lambda tensor: False),
            mock.patch.object(torch.Tensor, "cpu", transfer),
        ):
            yield transfers
    finally:
        torch.set_num_threads(threads)
