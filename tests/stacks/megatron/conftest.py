"""Ranks fork from a server that has Megatron loaded, which takes too long to repeat for each."""

from tests.support.processes import FORKS

FORKS.set_forkserver_preload(
    ["tests.stacks.megatron.gpt", "tests.stacks.megatron.stand_ins", "mithril_ckpt.integrations.megatron"]
)
