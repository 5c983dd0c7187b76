"""A busy disk must not fail a test that expects no warning."""

import math

from mithril_ckpt.save import writer

USUAL_LIMIT_S = writer._STALL_WORTH_SAYING_S


def never_warn_of_them():
    """In this process. The tests of that warning lower the limit again."""
    writer._STALL_WORTH_SAYING_S = math.inf
