"""Background threads, for the trainer and the agent alike."""

import threading
from collections.abc import Callable


def background(name: str, target: Callable[..., object], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name=name, daemon=True)
    thread.start()
    return thread
