"""The engine's constants that the rig changes, so that hundreds of nodes fit one machine.

None of them changes what a healthy job sends, or to whom.
"""

import sys
from types import FunctionType

from mithril_ckpt.tiers import shared_memory

_SLOT_UNIT_BYTES = 32 << 10
# Waits that wake several times a second to look at their own process. Together they would fill two cores.
_NAPS = {"_NAP_S", "_TICK_S", "_CHECK_S", "_IDLE_CHECK_S", "_WAIT"}
# Time limits that no option sets, and that an overloaded machine would run into.
_LIMITS = {
    *("HANDSHAKE_TIMEOUT_S", "_CONNECT_TIMEOUT", "_KNOCK_TIMEOUT_S", "_START_TIMEOUT_S", "_PEER_SILENCE_S"),
    "_LEAST_PATIENCE_S",
}
_FACTOR = 20


def apply():
    """Call once, after the imports."""
    shared_memory.HUGE_PAGE_BYTES = _SLOT_UNIT_BYTES
    if waits := sys.modules.get("mithril_ckpt.world.waits"):  # Its pauses between requests must stay.
        waits.pause_s = FunctionType(waits.pause_s.__code__, dict(vars(waits)))
    for name, module in list(sys.modules.items()):
        for constant in (_NAPS | _LIMITS) & vars(module).keys() if name.startswith("mithril_ckpt.") else ():
            setattr(module, constant, getattr(module, constant) * _FACTOR)
