"""The engine's constants that the rig changes, so that hundreds of nodes fit one machine.

None of them changes what is sent, or to whom.
"""

import sys

from mithril_ckpt.tiers import shared_memory

_SLOT_UNIT_BYTES = 32 << 10
# Waits that wake several times a second to look at their own process. Together they would fill two cores.
_NAPS = {"_NAP_S", "_TICK_S", "_CHECK_S", "_IDLE_CHECK_S", "_WAIT"}
_NAP_FACTOR = 20


def apply():
    """Call once, after the imports."""
    shared_memory.HUGE_PAGE_BYTES = _SLOT_UNIT_BYTES
    for name, module in list(sys.modules.items()):
        for nap in _NAPS & vars(module).keys() if name.startswith("mithril_ckpt.") else ():
            setattr(module, nap, getattr(module, nap) * _NAP_FACTOR)
