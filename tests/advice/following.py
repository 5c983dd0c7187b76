"""Each test in this folder provokes a message that gives advice, does as it says, and checks the result."""

from contextlib import contextmanager

import pytest

import mithril_ckpt as mc
from tests.support.runs import assert_holds, save_steps


@contextmanager
def refused(advice):
    """Fails with an ordinary exception, which a rank's process can hand back."""
    try:
        with pytest.raises(mc.CheckpointError, match=advice) as caught:
            yield caught
    except pytest.fail.Exception as failure:
        raise AssertionError(str(failure)) from None


def stores(root, **options):
    """A job at `root` saves a step, and the root gives it back."""
    with mc.Checkpointer(root, **options) as ckpt:
        save_steps(ckpt, [4])
    assert_holds(mc.load(root, storage_options=options.get("storage_options")), 4)
