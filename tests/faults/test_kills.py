"""SIGKILL at random moments: no wrong restore, no acknowledged step lost, no hang, nothing left behind."""

import os
import random
import shutil
import signal
import time
from collections import Counter

import psutil
import pytest

import mithril_ckpt as mc
from mithril_ckpt.format import paths
from mithril_ckpt.storage.store import is_temporary
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire.messages import TIERS
from tests.faults.trainer import LONG, SEED, follow, train
from tests.support.agents import eventually, kill, send
from tests.support.commands import mithril

pytestmark = pytest.mark.long

# Ranks by node, overlap, whether there is a local tier, and one more feature.
JOBS = [("a", True, True, None), ("ab", False, True, "undeclared"), ("aab", True, False, None)]
JOBS += [("a", False, True, "declared"), ("ab", False, False, "large")]
if LONG:
    JOBS = [
        (nodes, overlap, local, None)
        for overlap in (False, True)
        for local in (True, False)
        for nodes in ("a", "aa", "ab", "aab", "abc")
    ]
    JOBS += [
        (nodes, overlap, local, frozen)
        for nodes, overlap, local in (("a", False, True), ("ab", False, True), ("aab", True, False))
        for frozen in ("declared", "undeclared")
    ]
    JOBS += [("ab", False, False, "large"), ("aab", True, True, "large")]
    JOBS += [("abc", False, True, "parity"), ("aabc", True, False, "parity")]
    JOBS += [("a", False, False, "one slot"), ("aab", True, True, "one slot")]
    JOBS += [("ab", True, True, "kept"), ("a", False, True, "followed")]
OPTIONS = {
    "parity": {"parity_group": 3, "slots": 2},
    "one slot": {"slots": 1, "peers": 0},
    "kept": {"keep_best": mc.Best("age"), "keep_local": 3},  # The best step is the oldest.
    "followed": {"serve": True},
}
KILLS_PER_JOB = 25 if LONG else 5
VICTIMS = ("trainer", "agent", "node", "node and disk", "every process")
SIZE, KEEP = 100_000, 2
LARGE = 4_000_000  # It grows, and goes to a peer on several connections.


def agents_in(sockets, node=None):
    """By their command line, which names this test's socket folder: one that is starting does not answer."""
    found = []
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        ours = "mithril_ckpt.agent" in words and os.path.dirname(words[-3]) == str(sockets)
        if ours and node in (None, words[-4]):
            found.append(process.pid)
    return found


class Run:
    """One root, launched again and again. `floors` has the newest step that each tier still vouches for."""

    def __init__(self, folder, sockets, launch, nodes, options, feature=None):
        self.frozen = feature if feature in ("declared", "undeclared") else None
        self.grows = feature == "large"
        self.folder, self.sockets, self.launch, self.nodes = folder, sockets, launch, nodes
        self.options, self.floors, self.life, self.job = options, dict.fromkeys(TIERS, 0), 0, None
        self.tiers = {"memory", "remote"} | (
            {"peer"} if len(set(nodes)) > 1 and options.get("peers", 1) else set()
        )
        self.tiers |= {"local"} if "local_dir" in options else set()

    def start(self, steps=None):
        self.life += 1
        self.log = self.folder / f"life-{self.life}.log"
        self.log.touch()
        self.job = self.launch.job(self.nodes)
        given = self.folder / "run", self.options, self.log, self.life, LARGE if self.grows else SIZE, steps
        for process in self.job:
            process.start(train, *given, self.frozen, self.grows)

    def lines(self, errors=False):
        lines = [line.split(" ") for line in self.log.read_text().split("\n")[:-1]]
        bad = [" ".join(line) for line in lines if line[0] == "wrong" or (line[0] == "error" and not errors)]
        assert not bad, f"launch {self.life}"
        return lines

    def newest(self, errors=False):
        newest = Counter()
        for tier, step, *_ in self.lines(errors):
            if tier in TIERS:
                newest[tier] = max(newest[tier], int(step))
        return newest

    def await_acknowledgements(self, tiers, after=0):
        eventually(lambda: all(self.newest()[tier] > after for tier in tiers))

    def end(self):
        """As torchrun does when a rank has died. Then judge this launch's restore, and note its promises."""
        for process in self.job:
            process.kill()
        self.job = None
        restores = {tuple(map(int, line[1:])) for line in self.lines(errors=True) if line[0] == "restored"}
        assert len(restores) <= 1, f"the ranks of launch {self.life} restored different snapshots"
        assert all(step >= max(self.floors.values()) for step, _ in restores), (self.life, self.floors)
        for tier, step in self.newest(errors=True).items():
            self.floors[tier] = max(self.floors[tier], step)

    def kill_agent(self, node):
        """Training goes on, in every tier."""
        (pid,) = agents_in(self.sockets, node)
        kill(pid)
        self.await_acknowledgements(self.tiers, self.newest()["memory"] + 3)

    def kill_nodes(self, names, chance, disk=False):
        trainers = [process.pid for process in self.job if process.node in names]
        agents = [pid for name in names for pid in agents_in(self.sockets, name)]
        send(agents + trainers, signal.SIGSTOP)  # So that neither reacts to the other's death.
        send(trainers, signal.SIGKILL)
        while agents := [pid for name in names for pid in agents_in(self.sockets, name)]:
            send(agents, signal.SIGKILL)
            for pid in agents:
                kill(pid)
        time.sleep(chance.uniform(0, 0.1))
        self.end()
        survivors = set(self.nodes) - set(names)
        self.floors["memory"], self.floors["peer"] = self.floors["peer"] if survivors else 0, 0
        if disk:
            self.floors["local"] = 0
            for name in names:
                shutil.rmtree(self.folder / "local" / name, ignore_errors=True)


@pytest.mark.parametrize(("nodes", "overlap", "local", "feature"), JOBS)
def test_sigkill_at_random_moments(
    tmp_path, sockets, launch, nodes, overlap, local, feature, record_property, monkeypatch
):
    monkeypatch.setenv("MITHRIL_HOST", "127.0.0.1")
    chance = random.Random(f"{SEED} {nodes} {overlap} {local}")
    options = {"overlap": overlap, "remote_every": 3, "keep": KEEP, "timeout": 60}
    options |= {"local_dir": tmp_path / "local", "local_every": 2} if local else {}
    run = Run(tmp_path, sockets, launch, nodes, options | OPTIONS.get(feature, {}), feature)
    if feature == "followed":
        (follower,) = launch.job("f")
        follower.start(follow, tmp_path / "run", SIZE)
    victims = [*VICTIMS * (KILLS_PER_JOB // len(VICTIMS))]
    chance.shuffle(victims)
    for victim in victims:
        node, early = chance.choice(nodes), victim != "agent" and not run.job and chance.random() < 0.2
        if not run.job:
            run.start()
        if victim == "node and disk" and not run.floors["remote"]:  # That disk may have the only copy.
            run.await_acknowledgements(["remote"])
        if not early:  # Otherwise it falls in the agent's start, the restore or the claim.
            run.await_acknowledgements(["memory"])
        time.sleep(chance.uniform(0, 0.6 if early else 0.25))
        run.lines()
        if victim == "agent":
            run.kill_agent(node)
        elif victim == "trainer":
            chance.choice(run.job).kill()
            time.sleep(chance.uniform(0, 0.1))
            run.end()
        else:
            names = set(nodes) if victim == "every process" else {node}
            run.kill_nodes(names, chance, disk=victim == "node and disk")
    if run.job:
        run.end()
    run.start(steps=3 * (KEEP + 1))
    for process in run.job:
        process.result()
    trainers = [psutil.Process(process.pid) for process in run.job]
    assert not [m.path for trainer in trainers for m in trainer.memory_maps() if "mithril-slot" in m.path]
    run.end()
    record_property("kills", len(victims))
    if feature == "followed":
        tiers, last = follower.result()
        assert tiers - {"remote"} and last == Root.at(tmp_path / "run").committed()[-1].step

    eventually(lambda: not agents_in(sockets))
    assert list(sockets.iterdir()) == []
    for folder in [tmp_path / "run", *tmp_path.glob("local/*/*")]:
        tier = Root.at(folder)
        committed = tier.committed()
        # A disk may still have the copy from which one of the last steps was uploaded.
        started = [s for s in tier.started() if s in committed or folder.name == "run" or s < committed[0]]
        if feature == "kept":  # A recent step that lacks rank 0's metrics may yet be the best.
            started = [s for s in started if s in committed or s.epoch + KEEP < committed[-1].epoch]
        # With one slot, a step between the last scheduled one and the newest is stored too.
        counts = {"kept": [KEEP + 1], "one slot": [KEEP, KEEP + 1]}.get(feature, [KEEP])
        assert started == committed and len(committed) in counts, folder
        assert [key for key in tier.store.walk("") if is_temporary(key)] == [], folder
        used = set(filter(None, map(paths.parse_use, tier.store.walk(paths.SNAPSHOTS))))
        assert set(tier.store.children(paths.SHARED)) - {paths.NODE} == used, folder
        assert bool(used) == bool(run.frozen)
    local_dirs = [word for folder in tmp_path.glob("local/*") for word in ("--local-dir", folder)]
    mithril("verify", tmp_path / "run", *local_dirs)
