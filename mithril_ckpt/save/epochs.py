"""The claim of a job that saves without having called `restore`."""

from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.format.records import Claim
from mithril_ckpt.restore.sources import Sources


def claim_without_restore(sources: Sources, token: str) -> Claim:
    """For a job that saves first. Its ranks share `token`, so any of them finds the same claim."""
    root = sources.root
    committed = root.committed()
    run = root.run_id(root.epochs(), committed)
    own = [
        tier for kind in ("memory", "local") for _, tier in sources.tiers((kind, sources.node), run or token)
    ]
    used = run and (committed or root.started() or any(tier.holdings(run).receipts for tier in own))
    epochs = root.epochs()  # Again, so that it shows the claim of any rank of ours whose piece we just saw.
    for epoch in reversed(epochs[-8:]):
        if (claim := root.claim_of(epoch)) and claim.token == token:
            return claim
    if used:
        raise InvalidArgument(
            f"{root.where} already holds checkpoints. Call restore() before the first save(), or choose a "
            "new root for a new run."
        )
    return Claim(run, max(epochs, default=0) + 1, token, None) if run else Claim(token, 1, token, None)
