from tests.support.interface import assert_pinned


def _check():
    from mithril_ckpt.integrations import megatron_bridge

    assert_pinned(megatron_bridge)
    return {"checked": True}


def test_the_public_interface_is_the_pinned_one(call, zygote):
    zygote.load("tests.stacks.megatron_bridge.calls")  # Bridge imports only after its stand-ins.
    assert zygote.launcher(__name__, "_check")(1)[0]["checked"]
