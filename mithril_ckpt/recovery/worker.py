"""A thread that runs calls in order, for a caller that may have to walk away from them."""

import queue
from collections.abc import Callable
from concurrent.futures import Future

from mithril_ckpt.threads import background


class Worker:
    """Unlike an executor's, its thread does not hold up Python's exit. Any thread may call it."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], Future[str | None]] | None]
        self._jobs = queue.SimpleQueue()
        self._thread = background(name, self._serve)

    def submit(self, job: Callable[[], object]) -> Future[str | None]:
        """The future holds None, or why the job failed. An exception would keep the job's tensors alive."""
        future: Future[str | None] = Future()
        self._jobs.put((job, future))
        return future

    def end(self) -> None:
        """After the jobs submitted so far. Later ones never run."""
        self._jobs.put(None)

    def ended(self, timeout_s: float = 0.0) -> bool:
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        while (item := self._jobs.get()) is not None:
            (job, future), failure = item, None
            try:
                job()
            except Exception as error:
                failure = str(error).partition("\n")[0] or type(error).__name__
            del item, job
            future.set_result(failure)
