"""LoRA fine-tunes of a small random GPT-2, which test_frozen_base.py starts in other processes."""

import hashlib
import logging
from contextlib import nullcontext
from unittest.mock import patch

import bitsandbytes  # noqa: F401  PEFT would import it in every launch.
import lightning.pytorch as pl
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    default_data_collator,
    set_seed,
)

import mithril_ckpt as mc
from mithril_ckpt.integrations import lightning
from mithril_ckpt.integrations.transformers import MithrilTrainer
from tests.support.frameworks import die

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
STEPS, WORDS = 4, 8192


def _job(base):
    """The base has 4.5 MB."""
    set_seed(base)
    config = GPT2Config(
        vocab_size=WORDS, n_positions=8, n_embd=112, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = GPT2LMHeadModel(config)
    set_seed(0)
    model = get_peft_model(model, LoraConfig(r=32, target_modules=["c_attn"], fan_in_fan_out=True))
    return model, [{"input_ids": row, "labels": row} for row in torch.randint(64, (16, 8))]


def _tokenizer():
    """The stock Trainer writes it at every save."""
    words = {f"word{number}": number for number in range(WORDS)}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(words, "word0")))


def _outcome(model, optimizer, restored):
    moments = [value for state in optimizer.state.values() for _, value in sorted(state.items())]
    data = b"".join(tensor.detach().numpy().tobytes() for tensor in (*model.parameters(), *moments))
    return {"end": hashlib.sha256(data).hexdigest(), "restored": restored and restored.step}


def train(folder, *, stock=False, base=0, kill_after=None, frozen_base=False, **options):
    class Kill(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == kill_after:
                die()

    model, rows = _job(base)
    quiet = {"disable_tqdm": True, "report_to": "none", "use_cpu": True}
    args = TrainingArguments(str(folder / "out"), max_steps=STEPS, save_steps=1, learning_rate=0.01, **quiet)
    with nullcontext() if stock else mc.Checkpointer(folder / "run", keep=None, **options) as ckpt:
        ours = {} if stock else {"checkpointer": ckpt, "frozen_base": frozen_base}
        trainer = (Trainer if stock else MithrilTrainer)(
            model, args, default_data_collator, rows, processing_class=_tokenizer(), callbacks=[Kill], **ours
        )
        trainer.train()
    return _outcome(model, trainer.optimizer, getattr(trainer, "restored", None))


class Tuning(pl.LightningModule):
    def __init__(self, model, kill_after):
        super().__init__()
        self.model, self.kill_after = model, kill_after

    def training_step(self, batch):
        if self.global_step == self.kill_after:
            die()
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=0.01)


class Hooked(Tuning):
    """With a hook, the weights are read as a copy first, and Lightning loads that."""

    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["state_dict"].keys() == self.state_dict().keys()


class Editing(Tuning):
    """After a hook's edit, Lightning's load is the only one."""

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {key: value.clone() for key, value in checkpoint["state_dict"].items()}
        checkpoint["state_dict"]["unknown"], self.strict_loading = torch.ones(1), False


def fit(folder, *, stock=False, base=0, kill_after=None, kind="Tuning", **options):
    model, rows = _job(base)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    with patch.object(lightning, "Checkpointer", wraps=mc.Checkpointer) as opened:
        callbacks = [] if stock else [lightning.MithrilCheckpoint(folder / "run", keep=None, **options)]
    trainer = pl.Trainer(max_steps=STEPS, callbacks=callbacks, enable_checkpointing=not stock, **quiet)
    trainer.fit(globals()[kind](model, kill_after), torch.utils.data.DataLoader(rows, 2))
    outcome = _outcome(model, trainer.optimizers[0], callbacks and callbacks[0].restored)
    return outcome | {"options": [call.kwargs for call in opened.call_args_list]}
