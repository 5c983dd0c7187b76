"""A busy disk must not fail a test that expects no warning."""

import math

from mithril_ckpt.save import trainer_slots

USUAL_LIMIT_S = trainer_slots._STALL_WORTH_SAYING_S


def never_warn_of_them():
    """In this process. The tests of that warning lower the limit again."""
    trainer_slots._STALL_WORTH_SAYING_S = math.inf
