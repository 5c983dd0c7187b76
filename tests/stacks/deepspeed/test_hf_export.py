"""An engine around a Transformers model exports as a folder."""

from contextlib import closing

import torch

import mithril_ckpt as mc
from tests.stacks.deepspeed.stand_ins import SMALL_BUCKETS, use_cpu
from tests.support.commands import mithril
from tests.support.processes import Launcher

TOKENS = torch.arange(12).view(2, 6)


def _train(me, root):
    deepspeed = use_cpu()
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=41, tie_word_embeddings=True, **sizes))
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 3, **SMALL_BUCKETS}}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.backward(engine(TOKENS, labels=TOKENS).loss)
    engine.step()
    with mc.Checkpointer(root) as ckpt:
        ckpt.save(1, {"model": engine})
    with torch.no_grad():
        return engine(TOKENS).logits.numpy()


def test_zero_3_exports_a_folder_with_the_trained_models_outputs(tmp_path):
    from transformers import AutoModelForCausalLM

    with closing(Launcher()) as launcher:
        wanted = launcher.job("aa").call(_train, tmp_path / "run")[0]
    mithril("export", tmp_path / "run", tmp_path / "out", "--format", "hf")
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    torch.testing.assert_close(model(TOKENS).logits.detach().numpy(), wanted)
