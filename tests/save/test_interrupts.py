"""Ctrl-C at any call inside the engine leaves a Checkpointer that can still save and close."""

import signal
import sys
from functools import partial
from itertools import count

import pytest
import torch

import mithril_ckpt as mc
from mithril_ckpt.save.interrupts import uninterrupted
from tests.support.runs import NEVER

# The session with the agent, and the locks that it shares with its threads.
WATCHED = (
    "save/agent_session.py",
    "save/pending_snapshot.py",
    "save/writer.py",
    "wire/channel.py",
    "threading.py",
)


def interrupted(call, nth):
    """Whether `call` got as far as entering or leaving a watched function for the nth time."""
    events = count(1)

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(WATCHED) or frame.f_code.co_name == "__del__":
            return None
        frame.f_trace_lines = False
        if event != "exception" and next(events) == nth:
            sys.settrace(None)
            signal.raise_signal(signal.SIGINT)
        return trace

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    return False


@pytest.mark.parametrize("overlap", [False, True])
def test_an_emergency_save_works_wherever_a_save_was_interrupted(tmp_path, overlap):
    model, steps = torch.nn.Linear(30, 30), count(1)
    state = {"model": model, "optim": torch.optim.SGD(model.parameters())}

    def save():
        state["optim"].step()
        model.weight.data.fill_(step := next(steps))
        return ckpt.save(step, state)

    with mc.Checkpointer(tmp_path, overlap=overlap, remote_every=NEVER, timeout=20) as ckpt:
        save().wait()
        for nth in count(1):
            fired = interrupted(lambda: (save(), save(), ckpt.reserve(state)), nth)
            (last := save()).wait()
            if not fired:
                break
    assert nth > 100 and (mc.load(tmp_path, last.step)["model"]["weight"] == last.step).all()


def test_an_interrupted_step_is_saved_again_only_if_it_was_not_handed_over(tmp_path):
    outcomes = set()
    with mc.Checkpointer(tmp_path, remote_every=NEVER, timeout=20) as ckpt:
        ckpt.save(0, {"try": torch.zeros(9)}).wait()
        for step in count(1):
            if not interrupted(partial(ckpt.save, step, {"try": torch.full((9,), 1.0)}), step):
                break
            try:
                ckpt.save(step, {"try": torch.full((9,), 2.0)}, durable=True).wait()
                expected = 2
            except mc.InvalidArgument:
                ckpt.pin(step, f"at-{step}")
                expected = 1
            assert (mc.load(tmp_path, step)["try"] == expected).all()
            outcomes.add(expected)
    assert outcomes == {1, 2}


def test_the_reply_to_an_interrupted_request_is_not_taken_for_the_next(tmp_path):
    with mc.Checkpointer(tmp_path, timeout=20) as ckpt:
        for nth in range(1, 12):
            assert interrupted(ckpt._session.ping, nth)
            ckpt.save(nth, {"grows": torch.ones(nth << 20)}).wait("memory")


def test_a_signal_is_held_until_the_end_but_a_second_gets_through():
    seen = []
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append("handled"))
    try:
        with uninterrupted():
            for _ in range(2):
                signal.raise_signal(signal.SIGUSR1)
                seen.append("sent")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert seen == ["sent", "handled", "sent", "handled"]
