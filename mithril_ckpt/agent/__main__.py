"""The agent as a trainer starts it: `ROOT NODE SOCKET_STEM LOCK_FD LISTENER_FD`."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    if os.fork():
        os._exit(0)

    from mithril_ckpt.agent.daemon import serve
    from mithril_ckpt.wire.agent_listener import Listener
    from mithril_ckpt.wire.local_agents import Address

    root, node, stem, lock, sock = sys.argv[1:]
    serve(Listener.inherit(Address(root, node, Path(stem)), int(lock), int(sock)), resident=False)
