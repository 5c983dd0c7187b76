"""A bucket in a dict that counts what each of its clients asks, and clients that take turns."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from mithril_ckpt.format import paths, records
from mithril_ckpt.format.records import Claim
from tests.support.rules import RUN, receipt, snap


def bucket_of_a_run():
    return {paths.claim(1): records.encode_group(Claim(RUN, 1, "token", None))}


def store_pieces(objects, step, ranks, world, chunks=1):
    for rank in ranks:
        folder = paths.piece_folder(snap(step), rank)
        objects.update({f"{folder}/c/{chunk}": b"" for chunk in range(chunks)})
        objects[f"{folder}/{paths.NODE}"] = records.encode_array(receipt(step, rank, world))


class BucketDouble:
    """`cost` has the requests by kind, and the entries that were listed and deleted."""

    url, concurrency = "the bucket", 1

    def __init__(self, objects, before_request=lambda kind, key: None):
        self.objects, self.before_request, self.cost = objects, before_request, Counter()

    def put(self, key, data):
        self._request("put", key)
        self.objects[key] = bytes(data)

    def create(self, key, data):
        self._request("create", key)
        return self.objects.setdefault(key, data) == data

    def get(self, key, max_bytes):
        self._request("get", key)
        if (data := self.objects.get(key)) is None:
            raise FileNotFoundError(key)
        return data

    def children(self, folder):
        start = len(folder) + 1 if folder else 0
        return self._listed({key[start:].partition("/")[0] for key in self._below(folder)})

    def walk(self, folder):
        return self._listed(self._below(folder))

    def unfinished(self, folder):
        self._request("list", folder)
        return []

    def delete(self, keys):
        if keys := list(keys):
            self._request("delete", keys[0])
            self.cost["deleted"] += sum(self.objects.pop(key, None) is not None for key in keys)

    def _below(self, folder):
        self._request("list", folder)
        prefix = f"{folder}/" if folder else ""
        return [key for key in list(self.objects) if key.startswith(prefix)]

    def _listed(self, names):
        self.cost["listed"] += len(names)
        return sorted(names)

    def _request(self, kind, key):
        self.before_request(kind, key)
        self.cost[kind] += 1


class Turns:
    """Runs one task at a time. At each `pause`, `pick` chooses the next from the queue of waiting ones."""

    def __init__(self, pick):
        self._pick, self._queue = pick, []

    def run(self, tasks):
        self._queue = [threading.Semaphore(0) for _ in tasks]
        with ThreadPoolExecutor(len(tasks)) as pool:
            running = [pool.submit(self._live, *pair) for pair in zip(self._queue[:], tasks, strict=True)]
            self._pass()
            return [one.result() for one in running]

    def pause(self):
        self._queue.append(own := threading.Semaphore(0))
        self._pass()
        own.acquire()

    def _live(self, turn, task):
        turn.acquire()
        try:
            return task()
        finally:
            self._pass()

    def _pass(self):
        if self._queue:
            self._queue.pop(self._pick(len(self._queue))).release()
