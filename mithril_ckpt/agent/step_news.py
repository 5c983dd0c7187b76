"""Lets followers wait at the coordinator for the job's next step."""

from mithril_ckpt.agent.agent import Agent
from mithril_ckpt.agent.system import start_thread
from mithril_ckpt.wire.messages import AwaitStep, NewestStep


class StepNews:
    """Owns when waiting followers wake, under the agent's lock. Any thread may call it.

    One thread, which the first of them starts, hears all that the coordinator tells its nodes. It wakes
    the followers only for a new step or a new job, so that their number adds nothing to the agent's work.
    """

    def __init__(self, agent: Agent) -> None:
        self._agent, self._woken = agent, agent.system.condition(agent.lock)
        self._is_watching = False

    def answer(self, request: AwaitStep) -> NewestStep:
        with self._agent.lock:
            if not self._is_watching:
                start_thread("step news", self._watch)
                self._is_watching = True
            return self._woken.wait_for(lambda: self._news(request), request.timeout_s) or NewestStep(True)

    def _news(self, request: AwaitStep) -> NewestStep | None:
        coordinator, after = self._agent.coordinator, request.after
        if not coordinator or self._agent.successor or coordinator.job.claim.run != request.run:
            return NewestStep(False)
        if after and coordinator.job.term < (after.epoch, after.generation):  # The job went on without it.
            return NewestStep(False)
        if (receipts := coordinator.in_memory) and (after is None or receipts[0].snapshot > after):
            return NewestStep(True, receipts, coordinator.job.nodes)
        return None

    def _watch(self) -> None:
        agent, seen = self._agent, None
        with agent.lock:
            while True:
                coordinator = agent.coordinator
                if (now := (coordinator, coordinator and coordinator.in_memory[:1], agent.successor)) != seen:
                    seen = now
                    self._woken.notify_all()
                agent.downlinks.woken.wait()
