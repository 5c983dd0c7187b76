"""torchtitan's debug Llama, saved every third step. Kill it and start it again: it resumes from memory.

From a checkout of torchtitan, which has the debug tokenizer and data, with this folder on PYTHONPATH:

torchrun --nproc-per-node 2 -m torchtitan.train --module torchtitan_llama --config llama
"""

import torchtitan

from mithril_ckpt.integrations.torchtitan import MithrilCheckpointManager


def llama():
    manager = MithrilCheckpointManager.Config(interval=3, options={"remote_every": 300})
    if torchtitan.__version__.startswith("0.3"):
        from torchtitan.models.llama3.config_registry import llama3_debugmodel

        config = llama3_debugmodel()
        config.checkpoint = manager
    else:
        from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

        config = llama3_debugmodel(attn_backend="flex")
        config.checkpointer = manager
    return config
