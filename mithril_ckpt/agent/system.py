"""What an agent's rules take from the machine. The simulation hands in a subclass."""

import shutil
import threading
import time

from mithril_ckpt.agent import log
from mithril_ckpt.agent.rules.ledger import MIN_BACKLOG_STEPS
from mithril_ckpt.agent.threads import start_when_possible
from mithril_ckpt.tiers.root import Root, local_tier
from mithril_ckpt.tiers.shared_memory import Region, require_memory
from mithril_ckpt.wire.local_agents import peer_process


class System:
    log = log
    min_backlog_steps = MIN_BACKLOG_STEPS
    monotonic = staticmethod(time.monotonic)
    lock = staticmethod(threading.RLock)
    condition = threading.Condition
    start_when_possible = staticmethod(start_when_possible)
    peer_process = staticmethod(peer_process)
    require_memory = staticmethod(require_memory)
    allocate_region = Region.allocate
    map_region = Region
    root = Root.at_canonical
    local_tier = staticmethod(local_tier)
    disk_usage = staticmethod(shutil.disk_usage)
