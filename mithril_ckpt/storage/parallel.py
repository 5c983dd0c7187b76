"""Storage calls on several threads, which all stop at the first failure or interrupt."""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from mithril_ckpt.storage.retry import while_backing_off

T = TypeVar("T")
U = TypeVar("U")


def in_parallel(call: Callable[[U], T], items: Sequence[U], threads: int) -> list[T]:
    """The results in order. The caller's thread is one of `threads`, and no call is running on return.

    After a failure no item is begun, and one that is waiting out throttling gives up.
    """
    queue = enumerate(items)
    results: dict[int, T] = {}
    failures: list[BaseException] = []

    def stop_if_failed() -> None:
        if failures:
            raise CancelledError

    def work() -> None:
        try:
            with while_backing_off(stop_if_failed):
                for index, item in queue:
                    stop_if_failed()
                    results[index] = call(item)
        except BaseException as error:
            failures.append(error)

    helpers = min(threads, len(items)) - 1
    with ThreadPoolExecutor(max(1, helpers), "mithril storage") as pool:
        try:
            running = [pool.submit(copy_context().run, work) for _ in range(helpers)]
            work()
            for helper in running:
                helper.result()
        except BaseException as error:
            failures.append(error)
    if not failures:
        return [results[index] for index in range(len(items))]
    try:
        # An interrupt is never hidden behind an error.
        raise min(failures, key=lambda failure: isinstance(failure, Exception))
    finally:
        failures.clear()  # Or a cycle through the traceback would keep the callers' slots mapped.
