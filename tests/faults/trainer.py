"""What the ranks of the kill and soak tests run: a loop whose right values are known, and a log of it."""

import itertools
import os
import random
from collections import deque

import torch
import torch.distributed as dist

import mithril_ckpt as mc
from mithril_ckpt.wire.messages import TIERS
from tests.support.runs import open_run

LONG = os.environ.get("MITHRIL_LONG") == "1"
SEED = int(os.environ.get("MITHRIL_SEED") or 0)


def seeds(count):
    """Others for each value of MITHRIL_SEED."""
    return range(SEED * count, (SEED + 1) * count)


class Loop:
    """Every value depends on the step, the rank and the launch that saved it, so any mixture shows.

    `frozen` adds a model that does not train. A "declared" one never changes. An "undeclared" one is new at
    each launch's first step, so that shared parts come and go, and has a tensor beside it that never is.
    A state that `grows` does so at each launch's first steps, so that its slots have to.
    """

    def __init__(self, life, size, frozen=None, grows=False):
        self.life, self.model = life, torch.nn.ParameterList([torch.zeros(size), torch.zeros(size // 3)])
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1.0)
        self.state = {"model": self.model, "optim": self.optimizer, "eager": torch.zeros(size), "at": None}
        self._ramp = torch.arange(size, dtype=torch.float32) % 1021
        self._frozen, self._grows, self._taken = frozen, grows, 0
        if grows:
            self.state["grown"] = None
        if frozen:
            self.base = torch.nn.ParameterList([torch.nn.Parameter(self._base_values(0), False)])
            self.state["base"] = mc.FrozenBase(self.base) if frozen == "declared" else self.base
            self.state["lasting"] = mc.PerRank(torch.nn.Parameter(-self._base_values(0), False))

    def step(self, step):
        if self._frozen == "undeclared":
            self.base[0].data.copy_(self._base_values(self.life))
        values = self._values(step, self.life)
        for parameter in self.model:
            parameter.grad = parameter.detach() - values[: len(parameter)]
        self.optimizer.step()  # Exact: these are small whole numbers.
        self.state["eager"].copy_(-values)
        self._taken += 1
        self.state["at"] = [step, self.life, min(self._taken, 8)]
        if self._grows:
            self.state["grown"] = self._grown(values)

    def is_right(self, step):
        values = self._values(step, self.state["at"][1])
        parameters = all(torch.equal(p, values[: len(p)]) for p in self.model)
        if self._frozen:
            life = self.state["at"][1] if self._frozen == "undeclared" else 0
            parameters &= torch.equal(self.base[0], self._base_values(life))
            parameters &= torch.equal(self.state["lasting"].value, -self._base_values(0))
        if self._grows:
            parameters &= torch.equal(self.state["grown"], self._grown(values))
        return parameters and torch.equal(self.state["eager"], -values) and self.state["at"][0] == step

    def _grown(self, values):
        return values[: len(values) // 4].repeat(self.state["at"][2])

    def _base_values(self, life):
        return torch.arange(300_000.0) + (life * 4 + dist.get_rank())

    def _values(self, step, life):
        return self._ramp + (step % 4000 * 256 + life % 64 * 4 + dist.get_rank())


def train(me, root, options, log_path, life, size, steps=None, frozen=None, grows=False):
    """Restore, then save until killed, or close after `steps`. Each acknowledgement is logged at once."""
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)

    def say(*words):
        os.write(log, (" ".join(map(str, words)).replace("\n", " ") + "\n").encode())

    try:
        loop, chance, unfinished = (
            Loop(life, size, frozen, grows),
            random.Random(f"{life} {dist.get_rank()}"),
            deque(),
        )
        open_run(me, root, **options)
        restored = me.ckpt.restore(loop.state)
        first = restored.step + 1 if restored else 1
        if restored and not loop.is_right(restored.step):
            say("wrong", restored)
        say("restored", first - 1, loop.state["at"][1] if restored else -1)
        for step in itertools.islice(itertools.count(first), steps):
            loop.step(step)
            handle = me.ckpt.save(step, loop.state, metrics={"age": step})
            unfinished.append((handle, set()))
            if chance.random() < 0.1:
                handle.wait()
            for handle, told in unfinished:
                for tier in TIERS:
                    if tier not in told and _is_done(handle, tier):
                        told.add(tier)
                        say(tier, handle.step)
            while len(unfinished) > 20:
                unfinished.popleft()
        me.ckpt.close()
    except Exception as error:
        say("error", repr(error))
        raise


def follow(me, root, size):
    """Through every kill, until the run closes. Returns the tiers that it read from, and its last step."""
    loop, tiers = Loop(0, size), set()
    for restored in mc.follow(loop.state, root):
        assert loop.is_right(restored.step) and restored.metrics == {"age": restored.step}, restored
        tiers.update(restored.bytes_by_tier)
    return tiers, restored.step


def _is_done(handle, tier):
    try:
        return handle.done(tier)
    except mc.SnapshotDropped:
        if tier != "peer":  # There, a newer step may overtake this one.
            raise
        return False
