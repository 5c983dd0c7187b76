"""A duration too long for a lock or a socket means no limit."""

from datetime import timedelta

import pytest

import mithril_ckpt as mc
from tests.support.runs import (
    assert_holds,
    close_run,
    committed,
    open_run,
    restore_and_check,
    restore_there,
    save_and_wait,
    save_steps,
    state_at,
)


@pytest.mark.parametrize("huge", [timedelta.max, 10**400, 2**32 / 1000], ids=["max", "int", "32 bits of ms"])
def test_in_one_process(tmp_path, huge):
    with mc.Checkpointer(tmp_path, timeout=huge, max_outage=huge, remote_every=timedelta.max) as ckpt:
        save_steps(ckpt, [1], durable=True).wait(timeout=huge)
        restore_and_check(ckpt)
        save_steps(ckpt, [2])
    assert_holds(mc.load(tmp_path, timeout=huge), 2)
    assert mc.load_into(state_at(0), tmp_path, timeout=huge).step == 2


def test_across_nodes_and_on_s3(s3, launch):
    options = s3.options | {"config_kwargs": {"connect_timeout": 1e300, "read_timeout": 1e300}}
    job = launch.job("ab")
    job.call(open_run, s3.url, storage_options=options, timeout=timedelta.max, peer_bytes_per_s=10**400)
    job.call(save_and_wait, [1], "peer")
    assert [restored.step for restored in job.call(restore_there)] == [1, 1]
    job.call(close_run)
    assert committed(s3.url, options) == [1]
    assert_holds(mc.load(s3.url, storage_options=options), 1)
