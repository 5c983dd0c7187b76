"""The peer row: rank 0 holds the state, and rank 1 is the other node."""

import os
import time
from contextlib import ExitStack

import torch

from mithril_ckpt.bench import limits
from mithril_ckpt.bench.competitors import is_installed, torchft_transfer
from mithril_ckpt.bench.contenders import Mithril, require_tier
from mithril_ckpt.bench.harness import Bench, Trial
from mithril_ckpt.bench.results import Comparison
from mithril_ckpt.bench.workloads import Workload

_TOKEN_BYTES = 4096


def peer(bench: Bench) -> list[Comparison]:
    rank, cpu = bench.rank, torch.device("cpu")
    whole = Workload(bench.settings.mix, bench.settings.size_bytes, cpu, 0, blank=rank == 1)
    work = Workload("small", _TOKEN_BYTES, cpu, rank) if rank else whole
    with ExitStack() as stack:
        os.environ["MITHRIL_NODE"] = ("owner", "peer")[rank]
        writer = stack.enter_context(Mithril(bench, work))
        # Rank 0 comes back on an empty node. With peers=0 that node is not refilled between the samples.
        os.environ["MITHRIL_NODE"] = ("newcomer", "peer")[rank]
        reader = stack.enter_context(Mithril(bench, work, peers=0))

        def copy() -> float:
            writer.save()
            started_s = time.perf_counter()
            writer.wait()
            return 0.0 if rank else time.perf_counter() - started_s

        def restore() -> None:
            require_tier(reader.ckpt.restore(work.state), "memory" if rank else "peer")

        trials = [
            Trial("Mithril", "mithril", copy, writer.change_state),
            Trial("Mithril", "mithril", restore, work.change, writer.check),
            *limits.transfers(bench, whole, (1, 2), stack),
        ]
        if is_installed(bench, "torchft"):

            def check() -> None:
                whole.check(int(bench.gather(whole.fingerprint())[0][0]), "torchft")

            transfer = torchft_transfer(bench, whole.plain)
            trials.append(Trial("torchft, PGTransport", "peer", transfer, work.change, check, bench.rounds))
        copied, restored, *others = bench.take_turns(trials, 2 * bench.rounds)
    found = []
    for key, title, ours in (
        ("peer-copy", "Verified copy to a peer's memory, from the return of save", copied),
        ("peer-restore", "Verified restore from a peer's memory", restored),
    ):
        found.append(Comparison(key, title, [ours, *others], nbytes=whole.nbytes))
        for limit in others[:2]:
            found[-1].expect_share(ours, limit, limit.name, 85)
    return found
