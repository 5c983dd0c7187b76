"""Deals this machine's GPUs out to the ranks that `mithril run` starts, even if there are too few."""

import os
import socket
from dataclasses import dataclass

import torch


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. CUDA ignores that list from its first wrong entry on."""
    count = torch.cuda.device_count()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(index) for index in range(count)]
    return [name.strip() for name in visible.split(",")][:count]


@dataclass(frozen=True)
class GpuShares:
    """`gpus` go in turn to the `ranks` of each of the `nodes`."""

    gpus: list[str]
    nodes: int
    ranks: int

    @property
    def shared(self) -> bool:
        return 0 < len(self.gpus) < self.nodes * self.ranks

    def environment(self, node: int, rank: int) -> dict[str, str]:
        if not self.gpus:
            return {}
        # CUDA refuses a list that names a GPU twice. So LOCAL_RANK, a script's device index, wraps round.
        first, count = node * self.ranks, min(self.ranks, len(self.gpus))
        own = [self.gpus[(first + offset) % len(self.gpus)] for offset in range(count)]
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(own), "LOCAL_RANK": str(rank % count)}
        if self.shared:
            # NCCL refuses two ranks on one GPU of one host. So each passes for a host of its own, which it
            # must not reach through the NVLink or the adapter that they have in common.
            variables["NCCL_HOSTID"] = f"{socket.gethostname()}-{node}-{rank}"
            variables |= {"NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0"}
        return variables
