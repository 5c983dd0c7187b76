"""Writers, pinners and deleters of shared parts, on one store with no lock between them.

Each is a process of its own with the engine's `Root`, and runs on a thread. One thread runs at a time, and a
seed decides at each storage call which is next. `python -m tests.simulation.shared_store SEED` replays it.
"""

import random
import re
import threading
from collections import Counter
from contextlib import suppress
from functools import cache
from types import SimpleNamespace

import msgspec

from mithril_ckpt._native import crc32c
from mithril_ckpt.errors import StorageError
from mithril_ckpt.format.pieces import MAX_BLOCK_BYTES, Geometry, Receipt, SharedPart, SnapshotId
from mithril_ckpt.tiers.notices import LIFE_S, Notices
from mithril_ckpt.tiers.root import Root
from tests.simulation.clock import Killed, Violation

_PAGE_BYTES, _CHUNKS = 4096, 2
_GEOMETRY = Geometry(_PAGE_BYTES, _PAGE_BYTES, _PAGE_BYTES)
_PARTS = (SharedPart(_CHUNKS * MAX_BLOCK_BYTES, MAX_BLOCK_BYTES),)
_NAMES = ("a" * 64, "b" * 64)


@cache
def _image(name):
    """A piece with one page of its own and this part, and its manifest."""
    image = name[0].encode() * (_PAGE_BYTES + _CHUNKS * MAX_BLOCK_BYTES)
    crcs = crc32c(image[:_PAGE_BYTES]).to_bytes(4, "little") * (len(image) // _PAGE_BYTES)
    manifest = {"version": 2, "required": [], "geometry": _GEOMETRY, "crcs": crcs, "parts": _PARTS}
    return memoryview(image), msgspec.json.encode(manifest)


class StoreDouble:
    """One process's way to a bucket. Any call may be delayed, be its last, or fail, also after its effect."""

    url, concurrency = "the root", 1

    def __init__(self, schedule):
        self._schedule, self._objects, self.alive = schedule, schedule.objects, True

    def put(self, key, data):
        self._call()
        self._schedule.change(key, data)
        self._call()

    stage = put

    def sync(self, folder):
        self._call()

    def create(self, key, data):
        self._call()
        if key not in self._objects:
            self._schedule.change(key, data)
        self._call()
        return self._objects.get(key) == data

    def get(self, key, max_bytes):
        self._call()
        if key not in self._objects:
            raise FileNotFoundError(key)
        return self._objects[key]

    def stream(self, key, offset, scratch, block_bytes):
        yield self.get(key, None)[offset : offset + len(scratch)]

    def children(self, folder):
        return sorted({key.removeprefix(f"{folder}/").partition("/")[0] for key in self.walk(folder)})

    def stamps(self, folder):
        return dict.fromkeys(self.children(folder))

    def walk(self, folder):
        self._call()
        return sorted(key for key in self._objects if key.startswith(f"{folder}/") or not folder)

    def delete(self, keys):
        """One by one. Notices have random names, so they go in the order in which they were posted."""
        keys = list(keys)
        notices = [key for key in self._objects if key in keys and "/retiring-" in key]
        for key in [*(key for key in keys if "/retiring-" not in key), *notices]:
            self._call()
            self._schedule.change(key, None)

    def _call(self):
        schedule = self._schedule
        if self.alive and not schedule.is_quiet:
            schedule.pause()
            if (luck := schedule.rng.random()) < schedule.death_chance:
                self.alive = False
            elif luck < schedule.death_chance + schedule.failure_chance:
                schedule.seen["failed call"] += 1
                raise StorageError("the root is down", transient=True)
        if not self.alive:
            raise Killed


class Schedule:
    def __init__(self, seed, log):
        self.rng = rng = random.Random(seed)
        self.objects, self.seen, self._log = {}, Counter(), log
        self.is_quiet, self._now_s = False, 0.0
        self.death_chance, self.failure_chance = rng.choice((0, 0.003, 0.01)), rng.choice((0, 0.01, 0.03))
        self._pause_chance = rng.choice((0.02, 0.1, 0.3))
        self._turns, self._turn, self._failure = {}, None, None  # A lock for each thread, on which it waits.
        self._names = [_NAMES[rng.random() < 0.4] for _ in range(4)]  # Of each step's part.
        self._ranks = rng.choice((1, 2))
        # The referee's account, by a piece's folder.
        self._vouched = {}  # The folder of the part that it must not lose.
        self._writes = []  # Those under way: the folder, and whether a delete has hit it meanwhile.

    def run(self):
        rng, roles = self.rng, {}
        for rank in range(self._ranks):
            roles[f"writer {rank}"] = self._write_steps, 1, rank
        if rng.random() < 0.5:
            roles["next job's writer"] = self._write_steps, 2, 0
        if rng.random() < 0.7:
            roles["pinner"] = (self._pin,)
        for number in range(rng.randint(1, 3)):
            roles[f"deleter {number}"] = (self._delete_steps,)
        self._turns = {name: threading.Semaphore(0) for name in roles}
        threads = [threading.Thread(target=self._live, args=(name, *role)) for name, role in roles.items()]
        for thread in threads:
            thread.start()
        self._pass_turn()
        for thread in threads:
            thread.join()
        if self._failure:
            raise self._failure
        self._check_end()

    # Taking turns.

    def pause(self, chance=None):
        if self.rng.random() < (chance or self._pause_chance):
            own = self._turns[self._turn]
            self._pass_turn()
            own.acquire()
        if self._failure:
            raise Killed

    def _pass_turn(self):
        if self._turns:
            self._turn = self.rng.choice(list(self._turns))
            self._turns[self._turn].release()

    def _live(self, name, role, *args):
        self._turns[name].acquire()
        try:
            for _ in range(2):  # Started again once, with nothing remembered.
                with suppress(Killed):
                    return role(self._root(), *args)
                self.seen["death"] += 1
        except Exception as error:
            self._failure = self._failure or error
        finally:
            del self._turns[name]
            self._pass_turn()

    def _root(self):
        root, machine = Root(StoreDouble(self)), f"{self.rng.randrange(3):016x}"
        Notices.__init__(root.notices, lambda: self._now_s, lambda: machine)  # Its parts have it already.
        return root

    # Roles.

    def _write_steps(self, root, epoch, rank):
        """It may fall so far behind that its steps are deleted while it writes them."""
        for step in range(len(self._names)):
            self._store(root, SnapshotId(epoch, 0, step), rank)
            self.pause(0.5)

    def _store(self, root, snapshot, rank):
        """As a rescue and a pin do. The receipt, if it is stored."""
        name = self._names[snapshot.step]
        image, manifest = _image(name)
        facts = "0" * 32, snapshot, rank, self._ranks, _GEOMETRY, len(manifest), crc32c(manifest), 0, 0
        receipt = Receipt(*facts, parts=_PARTS)
        source = SimpleNamespace(
            manifest=lambda: manifest,
            part_names=lambda: [name],
            stream=lambda start, stop: [image[start:stop]],
        )
        for _ in range(3):
            self._writes.append(write := SimpleNamespace(by=self._turn, folder=_folder(receipt), hit=False))
            try:
                if not root.has(receipt):
                    root.put(receipt, source, "memory")
                return receipt
            except StorageError:
                pass
            finally:
                self._writes.remove(write)
        return None

    def _pin(self, root):
        for number in range(2):
            self.pause(1)
            with suppress(StorageError):
                snapshot = self.rng.choice([*root.started(), SnapshotId(1, 0, 0)])
                root.pin(f"pin-{snapshot.epoch}-{snapshot.step}-{number}", snapshot)
                if not root.is_retiring(snapshot) and (receipt := self._store(root, snapshot, 0)):
                    self._pinned(_folder(receipt))

    def _delete_steps(self, root):
        """`mithril gc` may keep no step at all."""
        for _ in range(4):
            self.pause(1)
            with suppress(StorageError):
                root.retire(root.started()[: self.rng.choice((-1, -1, None))])
                self.seen["part deleted"] += len(root.sweep_parts())

    # The referee, which uses none of the engine's rules.

    def change(self, key, data):
        if self._log and (data is not None or key in self.objects):
            short = re.sub(r"(?<=[ab])[ab]{63}|(?<=retiring)-.*", "", key)
            self._log(self._turn, "deletes" if data is None else "puts", short)
        folder = "/".join(key.split("/")[:3])
        is_receipt = key.startswith("snapshots/") and "/rank-" in key and key == f"{folder}/zarr.json"
        if data is not None:
            self.objects[key] = data
            writes = (write for write in self._writes if (write.by, write.folder) == (self._turn, folder))
            if is_receipt and not any(write.hit for write in writes) and not self._is_doomed(folder):
                self._vouched[folder] = self._part_of(folder)
                self.seen["stored"] += 1
                self.seen["stored beside a notice"] += "-" in self._vouched[folder]
        elif self.objects.pop(key, None) is not None:
            for write in self._writes:
                write.hit |= write.folder == folder
            if is_receipt:
                self._vouched.pop(folder, None)
        if is_receipt or data is None:
            for piece, part in self._vouched.items():
                if not self._is_whole(part, _CHUNKS):
                    raise Violation(f"{piece} has its receipt, and has lost {part}")

    def _pinned(self, folder):
        """A piece that a delete tore can lack its own bytes. Nothing but a read finds that out."""
        if self._is_whole(folder, 1):
            self.seen["pinned"] += 1
            self._vouched[folder] = part = self._part_of(folder)
            if not self._is_whole(part, _CHUNKS):
                raise Violation(f"the pinned {folder} lacks {part}")

    def _is_doomed(self, folder):
        """A delete of its step is under way, and may have listed some of its keys."""
        return any(key.startswith(f"{folder.rpartition('/')[0]}/retiring-") for key in self.objects)

    def _part_of(self, folder):
        return "shared/" + re.search(r'"shared":\["(.*?)"', self.objects[f"{folder}/zarr.json"].decode())[1]

    def _is_whole(self, folder, chunks):
        return all(
            f"{folder}/{key}" in self.objects for key in ("zarr.json", *(f"c/{n}" for n in range(chunks)))
        )

    def _check_end(self):
        """With the faults over, a new process prunes: at once, and after an hour."""
        self.is_quiet, self._turn, root = True, "the last deleter", self._root()
        for _ in range(2):
            root.retire(root.started()[:-1])
            root.sweep_parts()
            self._now_s += LIFE_S
        used = {key.rpartition("/uses-")[2] for key in self.objects if "/uses-" in key}
        for key in self.objects:
            if key.startswith("shared/") and key.split("/")[1] not in {*used, "zarr.json"}:
                raise Violation(f"nothing refers to {key}, and it stays")


def _folder(receipt):
    return f"snapshots/e{receipt.snapshot.epoch}-g0-s{receipt.snapshot.step}/rank-{receipt.rank}"


def simulate_store(seed, log=None):
    """Run one schedule. Returns how often each thing of note happened."""
    schedule = Schedule(seed, log)
    try:
        schedule.run()
    except Exception as error:
        error.add_note(f"Replay with: python -m tests.simulation.shared_store {seed}")
        raise
    return schedule.seen


if __name__ == "__main__":
    import sys

    print(dict(simulate_store(int(sys.argv[1]), print)))
