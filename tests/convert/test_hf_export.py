"""`--format hf` writes what save_pretrained would, and from_pretrained gives the trained model back."""

import json
import shutil
import sys
import threading
import warnings
import weakref
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from torch import nn

import mithril_ckpt as mc
from mithril_ckpt.checkpointer import keep_tokenizer
from mithril_ckpt.errors import CheckpointWarning
from mithril_ckpt.save.models import ModelRecorder
from mithril_ckpt.tiers.tokenizers import write_tokenizer
from tests.convert.pretrained import long_only
from tests.support.commands import attempt, flip_bit, mithril, save_once

WORDS = 40
TOKENS = torch.arange(12).view(2, 6)
SIZES = {"vocab_size": WORDS, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def gpt2():
    config = hf.GPT2Config(vocab_size=WORDS, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    return hf.GPT2LMHeadModel(config)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))


def qwen_moe():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**SIZES, **experts))


def t5():
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes))


def tokenizer():
    words = {f"word{number}": number for number in range(WORDS)}
    return hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(words, "word0")))


def published(build, folder, **options):
    """A model that was loaded from a folder, which also has its tokenizer."""
    model = build()
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return type(model).from_pretrained(folder, **options)


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    return model


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]} | options)


def logits(model):
    decoder = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, **decoder).logits


def export(root, out, *options):
    """Returns our warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mithril("export", root, out, *options)
    return "\n".join(str(one.message) for one in caught if one.category is CheckpointWarning)


def export_hf(root, out, *options):
    return export(root, out, "--format", "hf", *options)


def refusal(root, *options):
    before = set(root.parent.iterdir())
    outcome = attempt("export", root, root.parent / "refused", "--format", "hf", *options)
    assert outcome.status in (1, 2) and set(root.parent.iterdir()) == before
    return " ".join(outcome.err.split())


def load(folder, kind=hf.AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def weights_in(folder):
    return {name: one for file in folder.glob("*.safetensors") for name, one in load_file(file).items()}


def assert_same_folder(ours, theirs):
    torch.testing.assert_close(weights_in(ours), weights_in(theirs), rtol=0, atol=0)
    for file in {*theirs.glob("*config.json")} - {theirs / "tokenizer_config.json"}:
        found, wanted = (json.loads((folder / file.name).read_text()) for folder in (ours, theirs))
        for fields in (found, wanted):
            fields |= {key: set(fields.get(key) or ()) for key in ("target_modules", "target_parameters")}
        assert found == wanted


def save_undescribed(root, state):
    """As the last release did."""
    with patch.object(ModelRecorder, "describe", return_value=[]):
        return save_once(root, state)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("build", [gpt2, qwen_moe, t5])
def test_a_whole_model_is_what_save_pretrained_writes(tmp_path, build):
    model = trained(published(build, tmp_path / "base"))
    model.generation_config.max_new_tokens = 7
    root, out = save_once(tmp_path / "run", {"model": model, "step": 1}), tmp_path / "out"
    assert export_hf(root, out, "--max-shard-size", "10kB") == ""
    model.save_pretrained(tmp_path / "stock")
    assert_same_folder(out, tmp_path / "stock")
    assert torch.equal(logits(load(out, type(model))), logits(model))
    assert hf.AutoTokenizer.from_pretrained(out).convert_tokens_to_ids("word7") == 7
    shards = [load_file(file).values() for file in out.glob("*.safetensors")]
    assert len(shards) > 1 and all(len(s) == 1 or sum(t.nbytes for t in s) <= 10_000 for s in shards)
    assert ("publishes some under others" in export(root, tmp_path / "plain")) == (build is qwen_moe)
    assert mc.load(root).keys() == {"model", "step"}


def test_a_cast_reaches_the_config_and_a_parted_tie_stays_parted(tmp_path):
    gpt2().save_pretrained(tmp_path / "base")
    model = load(tmp_path / "base")
    model.lm_head.weight = nn.Parameter(torch.randn(WORDS, 64))
    root, out = save_once(tmp_path / "run", {"model": model}), tmp_path / "out"
    said = export_hf(root, out, "--dtype", "bfloat16")
    assert "tie_word_embeddings is off" in said and "the export has no tokenizer" in said
    loaded = load(out)
    assert loaded.dtype == torch.bfloat16 and not loaded.config.tie_word_embeddings
    assert torch.equal(logits(loaded), logits(model.bfloat16()))


def test_each_step_has_the_config_and_tokenizer_of_its_time(tmp_path):
    model, words, root = llama(), tokenizer(), tmp_path / "run"
    written = patch.object(words, "save_pretrained", wraps=words.save_pretrained)
    described = patch.object(hf.LlamaConfig, "to_json_string", wraps=model.config.to_json_string)
    with mc.Checkpointer(root, keep=3) as ckpt, written as writes, described as descriptions:
        keep_tokenizer(ckpt, "model", words)
        for step in (1, 2, 3):
            ckpt.save(step, {"model": model})
        assert writes.call_count == descriptions.call_count == 1
        model.config.rope_parameters["rope_theta"] = 500.0
        ckpt.save(4, {"model": model})
        words.add_tokens(["<tool>"])
        model.resize_token_embeddings(WORDS + 1, mean_resizing=False)
        ckpt.save(5, {"model": model})
    mithril("gc", root, "--delete", "--grace", "0")
    for step, theta, size in ((3, 10000, WORDS), (4, 500, WORDS), (5, 500, WORDS + 1)):
        copy, out = tmp_path / f"copy{step}", tmp_path / f"out{step}"
        mithril("cp", root, copy, "--step", step)
        assert export_hf(copy, out) == ""
        config = load(out).config
        assert (config.rope_parameters["rope_theta"], config.vocab_size) == (theta, size)
        assert len(hf.AutoTokenizer.from_pretrained(out)) == size
    for chunk in root.glob("tokenizers/*/c/0"):
        chunk.write_bytes(b"other")
    assert "does not match its checksum" in refusal(root)
    assert export_hf(root, tmp_path / "mended", "--tokenizer", tmp_path / "out5") == ""


def test_verify_finds_a_damaged_tokenizer_and_a_restart_mends_it(tmp_path):
    state, root = {"model": llama()}, tmp_path / "run"

    def run_job():
        with mc.Checkpointer(root) as ckpt:
            keep_tokenizer(ckpt, "model", tokenizer())
            restored = ckpt.restore(state)
            ckpt.save(restored.step + 1 if restored else 1, state)

    run_job()
    files = [file for file in (root / "tokenizers").rglob("*") if file.is_file()]
    assert len(files) == 3
    for harm in (partial(flip_bit, position=2), Path.unlink):
        for file in files:
            good = file.read_bytes()
            harm(file)
            outcome = attempt("verify", root, "--json")
            (fault,) = json.loads(outcome.out)["record_faults"]
            assert outcome.status == 1 and str(file) in fault
            file.write_bytes(good)
        for file in files:
            harm(file)
        run_job()
        assert mithril("verify", root).endswith(" 0 damaged.\n")


def test_a_save_outlives_a_config_or_tokenizer_that_cannot_be_written(tmp_path):
    model = llama()
    model.config.callback = print
    (tmp_path / "run").mkdir()
    (tmp_path / "run/tokenizers").touch()
    with pytest.warns(CheckpointWarning) as caught, mc.Checkpointer(tmp_path / "run") as ckpt:
        keep_tokenizer(ckpt, "model", tokenizer())
        for step in (1, 2, 3):
            ckpt.save(step, {"model": model})
    said = [str(one.message) for one in caught]
    assert [sum(words in one for one in said) for words in ("not kept", "lacks the tokenizer")] == [1, 1]
    assert "--model" in refusal(tmp_path / "run")


def test_a_save_does_not_wait_for_the_root_to_take_a_tokenizer(tmp_path):
    is_back, tries, model = threading.Event(), [], llama()

    def write_after_outage(store, packed):
        tries.append(is_back.wait(60))
        if len(tries) == 1:
            raise mc.StorageError("the root is down")
        write_tokenizer(store, packed)

    with (
        patch("mithril_ckpt.save.models.write_tokenizer", write_after_outage),
        mc.Checkpointer(tmp_path / "run") as ckpt,
    ):
        keep_tokenizer(ckpt, "model", tokenizer())
        for step in (1, 2):
            ckpt.save(step, {"model": model})
        is_back.set()
    assert tries == [True, True]
    assert export_hf(tmp_path / "run", tmp_path / "out", "--step", 1) == ""
    assert len(hf.AutoTokenizer.from_pretrained(tmp_path / "out")) == WORDS


def test_a_save_outlives_odd_attributes(tmp_path):
    holder = nn.ModuleDict({"lm": llama(), "other": llama()})
    vars(holder)["dead"] = weakref.proxy(nn.Identity())
    holder.lm.name_or_path = "caf\udce9"
    holder.other.peft_config, holder.other.active_adapters = {"a": lora()}, [object()]
    holder.words, holder.other_words = tokenizer(), tokenizer()
    with pytest.warns(CheckpointWarning, match="not kept"):
        root = save_once(tmp_path / "run", {"model": holder})
    assert "has no tokenizer" in export_hf(root, tmp_path / "out", "--key", "model/lm")


def test_no_secret_is_kept(tmp_path):
    secret, model = "hf_" + "aB3" * 12, published(llama, tmp_path / "base")
    words = hf.AutoTokenizer.from_pretrained(tmp_path / "base", use_auth_token=secret)
    words.save_pretrained(tmp_path / "stock")
    assert secret in (tmp_path / "stock/tokenizer_config.json").read_text()
    model.config.arguments = {"wandb_api_key": "aB3aB3aB3", "command": f"train --token {secret}"}
    model.generation_config.token = "aB3aB3aB3"
    with pytest.warns(CheckpointWarning, match="hub token"), mc.Checkpointer(tmp_path / "run") as ckpt:
        keep_tokenizer(ckpt, "model", words)
        ckpt.save(1, {"model": model})
    assert not [f for f in (tmp_path / "run").rglob("*") if f.is_file() and b"aB3aB3aB3" in f.read_bytes()]
    assert export_hf(tmp_path / "run", tmp_path / "out") == ""
    assert len(hf.AutoTokenizer.from_pretrained(tmp_path / "out")) == len(words)


def test_a_model_that_reads_a_tensor_as_it_is_built(tmp_path, monkeypatch):
    """As the code that comes with some models of images does."""
    root, build = save_once(tmp_path / "run", {"model": llama()}), hf.LlamaModel.post_init
    monkeypatch.setattr(
        hf.LlamaModel, "post_init", lambda self: torch.linspace(0, 1, 2).tolist() and build(self)
    )
    export_hf(root, tmp_path / "out")
    assert "lm_head.weight" in weights_in(tmp_path / "out")


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher, self.head = torch.compile(llama()), gpt2(), nn.Linear(2, 2)
        self.words = tokenizer()


def test_a_key_picks_a_model_inside_another_module(tmp_path):
    pair = Pair()
    root = save_once(tmp_path / "run", {"app": {"net": mc.FrozenBase(pair)}})
    assert "'app/net/student', 'app/net/teacher'" in refusal(root)
    said = export_hf(root, tmp_path / "out", "--key", "app/net/student")
    assert "are left out, since they are not in 'app/net/student'" in said and "tokenizer" not in said
    assert torch.equal(logits(load(tmp_path / "out")), logits(pair.student._orig_mod))
    assert (tmp_path / "out/tokenizer.json").exists()


def test_a_model_is_known_inside_ddp_and_fsdp(zygote, tmp_path):
    published(qwen_moe, tmp_path / "base")
    zygote.launcher("tests.convert.hf_jobs", "save_wrapped")(2, tmp_path / "run", tmp_path / "base")
    for key in ("ddp", "fsdp"):
        assert export_hf(tmp_path / "run", tmp_path / key, "--key", key) == ""
        assert_same_folder(tmp_path / key, tmp_path / "base")
    manifests = sorted(tmp_path.glob("run/snapshots/*/*/manifest.json"))
    assert ["models" in json.loads(file.read_text()) for file in manifests] == [True, False]


@pytest.mark.parametrize("framework", ["train", long_only("fit")])
def test_the_trainer_and_lightning_need_no_argument(zygote, tmp_path, framework):
    zygote.launcher("tests.integrations.lora_runs", framework)(1, tmp_path, frozen_base=True)
    said = export_hf(tmp_path / "run", tmp_path / "out")
    assert said == "" if framework == "train" else "has no tokenizer" in said
    (saved,) = mc.load(tmp_path / "run", keys=["model"]).values()
    wanted = {
        key[key.index("base_model") :].replace(".default", ""): saved[key] for key in saved if "lora" in key
    }
    torch.testing.assert_close(weights_in(tmp_path / "out"), wanted, rtol=0, atol=0)
    if framework == "train":
        assert len(hf.AutoTokenizer.from_pretrained(tmp_path / "out")) == 8192


class Scaled(hf.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.scale = nn.Linear(1, 1)


def test_a_subclass_is_never_imported_and_loads_its_own_weights(tmp_path):
    model = Scaled(hf.LlamaConfig(**SIZES))
    assert "a class of your own" in export_hf(save_once(tmp_path / "run", {"model": model}), tmp_path / "out")
    torch.testing.assert_close(load(tmp_path / "out", Scaled).state_dict(), model.state_dict())


ADAPTERS = {
    "plain": lambda: lora(task_type="CAUSAL_LM"),
    "dora_and_head": lambda: lora(use_dora=True, modules_to_save=["lm_head"], bias="all"),
    "embeddings": lambda: lora(target_modules=["embed_tokens", "o_proj"]),
    "tokens": lambda: lora(trainable_token_indices=[1, 3]),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
}


@pytest.mark.parametrize(
    ("build", "config", "store"),
    [
        *((llama, config, True) for config in ADAPTERS.values()),
        (llama, ADAPTERS["dora_and_head"], False),
        (gpt2, lambda: lora(target_modules=["c_attn", "wte"], fan_in_fan_out=True), True),
        (qwen_moe, lambda: lora(target_parameters=["experts.gate_up_proj", "experts.down_proj"]), False),
    ],
    ids=[*ADAPTERS, "unstored", "tied", "experts"],
)
def test_a_peft_run_is_an_adapter_or_a_merged_model(tmp_path, build, config, store):
    model = trained(peft.get_peft_model(published(build, tmp_path / "base"), config()))
    root, wanted = save_once(tmp_path / "run", {"model": mc.FrozenBase(model, store)}), logits(model)
    assert not torch.allclose(wanted, logits(load(tmp_path / "base")), atol=1e-3)
    assert export_hf(root, tmp_path / "adapter") == ""
    model.save_pretrained(tmp_path / "stock")
    assert_same_folder(tmp_path / "adapter", tmp_path / "stock")
    again = peft.PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "adapter")
    assert torch.equal(logits(again), wanted)
    export_hf(root, tmp_path / "merged", "--merge")
    torch.testing.assert_close(logits(load(tmp_path / "merged")), wanted, atol=1e-4, rtol=1e-4)
    assert weights_in(tmp_path / "merged").keys() >= weights_in(tmp_path / "base").keys()
    assert "this is a PEFT run" in export(root, tmp_path / "plain")


def test_several_adapters_on_resized_embeddings(tmp_path):
    base = published(llama, tmp_path / "base")
    base.resize_token_embeddings(WORDS + 3, mean_resizing=False)
    model = peft.get_peft_model(base, lora())
    model.add_adapter(
        "other", lora(r=2, target_modules=["k_proj"], base_model_name_or_path=base.name_or_path)
    )
    model.base_model.model.model.norm.requires_grad_(True)
    optimizer = torch.optim.Adam(model.parameters())
    model(TOKENS).logits.sum().backward()
    optimizer.step()
    model.set_adapter("other")
    root = save_once(tmp_path / "run", {"model": trained(model), "optim": optimizer})
    said = export_hf(root, tmp_path / "out")
    assert "'model.norm.weight' were trained" in said and "may lack tokens" in said
    model.save_pretrained(tmp_path / "stock")
    for name in ("", "other"):
        assert_same_folder(tmp_path / "out" / name, tmp_path / "stock" / name)
    assert "base_model.model.lm_head.weight" in weights_in(tmp_path / "out")
    assert "'other', and not 'default'" in export_hf(root, tmp_path / "merged", "--merge")
    torch.testing.assert_close(logits(load(tmp_path / "merged")), logits(model), atol=1e-4, rtol=1e-4)
    root = save_once(tmp_path / "bare", {"model": mc.FrozenBase(model, store=False)})
    said = export_hf(root, tmp_path / "partial")
    assert "the adapter 'default' is left out" in said and "If the script resized them" in said
    assert "is not what the run was trained on" in refusal(root, "--merge")


def test_a_base_that_was_not_stored_must_be_the_right_one(tmp_path):
    base = published(llama, tmp_path / "base")
    base.add_adapter(lora(), "mine")
    root = save_once(tmp_path / "run", {"model": mc.FrozenBase(trained(base), store=False)})
    shutil.move(tmp_path / "base", tmp_path / "moved")
    published(llama, tmp_path / "wrong")
    assert "cannot be loaded" in refusal(root, "--merge")
    assert "is not what the run was trained on" in refusal(root, "--merge", "--model", tmp_path / "wrong")
    export_hf(root, tmp_path / "merged", "--merge", "--model", tmp_path / "moved")
    torch.testing.assert_close(logits(load(tmp_path / "merged")), logits(base), atol=1e-4, rtol=1e-4)
    export_hf(root, tmp_path / "adapter", "--model", tmp_path / "moved")
    assert torch.equal(logits(peft.AutoPeftModel.from_pretrained(tmp_path / "adapter")), logits(base))


@pytest.mark.parametrize(
    ("build", "bits", "store"),
    [(llama, "4bit", False), long_only(gpt2, "4bit", True), long_only(llama, "8bit", True)],
)
def test_qlora(tmp_path, build, bits, store):
    options = {f"load_in_{bits}": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    quantized = {"quantization_config": hf.BitsAndBytesConfig(**options)}
    base = published(build, tmp_path / "base", **quantized)
    model = trained(peft.get_peft_model(base, lora(target_modules="all-linear")))
    root = save_once(tmp_path / "run", {"model": mc.FrozenBase(model, store)})
    export_hf(root, tmp_path / "adapter")
    model.save_pretrained(tmp_path / "stock")
    assert_same_folder(tmp_path / "adapter", tmp_path / "stock")
    export_hf(root, tmp_path / "merged", "--merge")
    merged = load(tmp_path / "merged")
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # That kernel rounds to bfloat16.
    assert not hasattr(merged.config, "quantization_config")
    torch.testing.assert_close(
        logits(merged), logits(model), atol=0.05 if bits == "8bit" else 1e-4, rtol=1e-4
    )


def test_a_new_head_needs_nothing_of_the_base_but_its_class(tmp_path):
    published(llama, tmp_path / "base")
    kind = hf.LlamaForSequenceClassification
    model = trained(peft.get_peft_model(kind.from_pretrained(tmp_path / "base"), lora(task_type="SEQ_CLS")))
    root = save_undescribed(tmp_path / "run", {"model": mc.FrozenBase(model, store=False)})
    model.peft_config["default"].save_pretrained(tmp_path / "config")
    options = "--merge", "--model", tmp_path / "config"
    assert "has no model 'Trainer'" in refusal(root, *options, "--architecture", "Trainer")
    assert "score" in refusal(root, *options)
    export_hf(root, tmp_path / "out", *options, "--architecture", kind.__name__)
    merged = load(tmp_path / "out", kind)
    merged.config.pad_token_id = model.config.pad_token_id = 0
    torch.testing.assert_close(logits(merged), logits(model), atol=1e-4, rtol=1e-4)


def test_a_prompt_is_an_adapter_that_cannot_be_merged(tmp_path):
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8)
    model = trained(peft.get_peft_model(published(llama, tmp_path / "base"), config))
    root = save_once(tmp_path / "run", {"model": model})
    export_hf(root, tmp_path / "out")
    model.save_pretrained(tmp_path / "stock")
    assert_same_folder(tmp_path / "out", tmp_path / "stock")
    assert "cannot be merged" in refusal(root, "--merge")


def test_a_step_without_a_description_needs_its_model_named(tmp_path):
    model = trained(published(qwen_moe, tmp_path / "base"))
    model.resize_token_embeddings(WORDS + 1, mean_resizing=False)
    root = save_undescribed(tmp_path / "run", {"model": nn.ModuleDict({"lm": model})})
    published(gpt2, tmp_path / "other")
    assert "--model" in refusal(root)
    assert "no folder" in refusal(root, "--model", tmp_path / "absent")
    assert "--key model/backbone" in refusal(root, "--model", tmp_path / "base")
    assert "the step lacks 'transformer" in refusal(root, "--model", tmp_path / "other", "--key", "model/lm")
    said = export_hf(root, tmp_path / "out", "--model", tmp_path / "base", "--key", "model.lm")
    assert "vocab_size is changed" in said
    assert torch.equal(logits(load(tmp_path / "out")), logits(model))
    assert "no adapter to merge" in refusal(
        root, "--model", tmp_path / "base", "--key", "model/lm", "--merge"
    )
    assert "only for --format hf" in attempt("export", root, tmp_path / "plain", "--merge").err


def test_a_peft_step_without_a_description_needs_its_adapters_config(tmp_path):
    model = trained(peft.get_peft_model(published(llama, tmp_path / "base"), lora()))
    root = save_undescribed(tmp_path / "run", {"model": model})
    assert "this is a PEFT run" in export(root, tmp_path / "plain")
    assert "has no config of its adapter" in refusal(root, "--model", tmp_path / "base")
    model.peft_config["default"].save_pretrained(tmp_path / "config")
    assert export_hf(root, tmp_path / "out", "--model", tmp_path / "config", "--merge") == ""
    own = {name: weight for name, weight in model.state_dict().items() if "lora" in name}
    bare = save_once(tmp_path / "bare", {"model": own})
    assert "only the adapter" in export_hf(
        bare, tmp_path / "filled", "--model", tmp_path / "config", "--merge"
    )
    assert_same_folder(tmp_path / "filled", tmp_path / "out")
    holder = save_once(tmp_path / "holder", {"model": nn.ModuleDict({"base_model": llama()})})
    assert export(holder, tmp_path / "held") == ""
    torch.testing.assert_close(logits(load(tmp_path / "out")), logits(model), atol=1e-4, rtol=1e-4)


CODE = """
import transformers
class TinyConfig(transformers.LlamaConfig):
    model_type = "tiny"
class Tiny(transformers.LlamaForCausalLM):
    config_class = TinyConfig
"""


def test_code_that_comes_with_a_model_runs_only_with_the_flag(tmp_path, monkeypatch):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    published(llama, base := tmp_path / "base")
    (base / "tiny.py").write_text(CODE)
    config = json.loads((base / "config.json").read_text()) | {"model_type": "tiny"}
    config["auto_map"] = {"AutoConfig": "tiny.TinyConfig", "AutoModelForCausalLM": "tiny.Tiny"}
    (base / "config.json").write_text(json.dumps(config))
    model = hf.AutoModelForCausalLM.from_pretrained(base, trust_remote_code=True)
    root = save_once(tmp_path / "run", {"model": trained(model)})
    with patch.object(hf.dynamic_module_utils, "get_class_in_module") as imports:
        assert "--trust-remote-code" in refusal(root)
    assert not imports.called
    export_hf(root, tmp_path / "out", "--trust-remote-code")
    shutil.rmtree(base)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("name", ["../outside", "/outside", "config.json"])
def test_a_stored_file_name_stays_in_its_place(tmp_path, name):
    with mc.Checkpointer(tmp_path / "run") as ckpt:
        keep_tokenizer(ckpt, "model", SimpleNamespace(save_pretrained=None))
        name = f"{tmp_path}{name}" if name[0] == "/" else name
        with patch("mithril_ckpt.save.models.files_of", return_value={name: b"{}"}):
            ckpt.save(1, {"model": llama()})
    assert "has a file named" in refusal(tmp_path / "run")


def test_an_adapters_name_and_config_are_data(tmp_path):
    model = peft.get_peft_model(llama(), lora())
    fields = {"megatron_config": {"a": 1}, "megatron_core": "a_module_that_is_not_there"}
    vars(model.peft_config["default"]).update(fields)
    export_hf(save_once(tmp_path / "run", {"model": model}), tmp_path / "out")
    assert json.loads((tmp_path / "out/adapter_config.json").read_text()).items() >= fields.items()
    model.add_adapter(str(tmp_path / "outside").replace(".", ""), lora())
    assert "cannot be a folder's name" in refusal(save_once(tmp_path / "named", {"model": model}))
