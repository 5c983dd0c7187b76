"""On `PYTHONPATH` in the Makefile's `SUITE`, whose many interpreters each import torch.

Half of such a process's start and end is the garbage collector, walking through torch's modules again and
again. The other targets of the Makefile keep its usual thresholds.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)  # The first to be registered runs last.
