from mithril_ckpt.integrations import megatron
from tests.support.interface import assert_pinned


def test_the_public_interface_is_the_pinned_one():
    assert_pinned(megatron)
