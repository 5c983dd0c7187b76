"""An imported Hugging Face folder gives what `from_pretrained` gives, and a Trainer's goes on training."""

import json
import os
import shutil
import sys
import warnings
from contextlib import closing

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import mithril_ckpt as mc
from mithril_ckpt.convert import hf_import
from tests.convert import pretrained
from tests.convert.pretrained import IS_LONG, TOKENS, bert, gpt2, long_only, qwen3_moe, t5, train
from tests.support.commands import attempt, mithril_json
from tests.support.processes import Launcher
from tests.support.sameness import assert_same


def imported(source, root, *options):
    """The command's report, with the text of its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = mithril_json("import", source, root, *options)
    return report | {"said": "\n".join(str(w.message) for w in caught if w.category is mc.CheckpointWarning)}


def saved(model, folder, edit=None, **config):
    model.save_pretrained(folder)
    if edit:
        weights = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
        save_file(edit(weights), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def assert_equal(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [key for key in ours if not torch.equal(torch.as_tensor(ours[key]), theirs[key])] == []


def assert_loads_as_pretrained(kind, folder, root, **options):
    theirs = kind.from_pretrained(folder)
    ours = kind(theirs.config).to(theirs.dtype)
    assert not mc.load_into({"model": ours}, root, **options).skipped
    assert_equal(ours.state_dict(), theirs.state_dict())


def old_gpt2(weights):
    """As it was published: the base model alone, with its attention mask."""
    bare = {key.removeprefix("transformer."): value for key, value in weights.items()}
    return bare | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}


def old_t5(weights):
    twins = {"encoder.embed_tokens.weight": weights["shared.weight"].clone()}
    unused = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
    return weights | twins | {unused: torch.ones(32, 2)}


def old_bert(weights):
    names = {
        key: key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for key in weights
    }
    return {names[key]: value for key, value in weights.items()}


def pegasus():
    sizes = {
        "d_model": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
    }
    return hf.PegasusForConditionalGeneration(hf.PegasusConfig(**sizes, **TOKENS))


def without(name):
    return lambda weights: {key: value for key, value in weights.items() if key != name}


@pytest.mark.parametrize(
    ("make", "edit", "named"),
    [
        (gpt2, old_gpt2, "left out, as by from_pretrained: 'h.0.attn.bias'."),
        (t5, old_t5, "EncDecAttention.relative_attention_bias.weight"),
        (bert, old_bert, "such as bert.embeddings.LayerNorm.beta"),
        (qwen3_moe, None, "72 of the weights changed"),
        (lambda: qwen3_moe().bfloat16(), None, "72 of the weights"),
        (pegasus, without("final_logits_bias"), "initialized, as in from_pretrained: 'final_logits_bias'"),
    ],
)
def test_a_folder_loads_into_its_model(tmp_path, make, edit, named):
    folder = saved(model := make(), tmp_path / "model", edit)
    assert named in imported(folder, tmp_path / "run")["said"]
    assert_loads_as_pretrained(type(model), folder, tmp_path / "run")


def test_an_import_and_an_export_give_the_folder_back(tmp_path):
    model = qwen3_moe()
    model.generation_config.max_new_tokens = 7
    source = saved(model, tmp_path / "model")
    vocabulary = {word: number for number, word in enumerate(("<|endoftext|>", "a", "b", "ab", "c"))}
    hf.Qwen2Tokenizer(vocabulary, [("a", "b")], chat_template="{{ messages }}").save_pretrained(source)
    imported(source, tmp_path / "run")
    folder, out = source.rename(tmp_path / "moved"), tmp_path / "out"
    with warnings.catch_warnings(action="error", category=mc.CheckpointWarning):
        mithril_json("export", tmp_path / "run", out, "--format", "hf")
    assert sorted(os.listdir(out)) == sorted(os.listdir(folder))
    assert_equal(load_file(out / "model.safetensors"), load_file(folder / "model.safetensors"))
    assert hf.AutoModelForCausalLM.from_pretrained(out).generation_config.max_new_tokens == 7
    tokenizer = hf.AutoTokenizer.from_pretrained(out)
    assert (tokenizer("cab").input_ids, tokenizer.chat_template) == ([4, 3], "{{ messages }}")
    (folder / "tokenizer.json").write_text("{")
    assert "tokenizer of" in imported(folder, tmp_path / "other")["said"]


def test_experts_are_fused_one_tensor_at_a_time_from_shards(tmp_path, monkeypatch):
    """Each fused tensor spans chunks, and none is computed before the import reads it."""
    model = qwen3_moe(hidden_size=256, moe_intermediate_size=256, num_hidden_layers=4)
    model.save_pretrained(folder := tmp_path / "model", max_shard_size="5MB")
    results, most, run = [], [], hf_import._run

    def counted(*args):
        made = run(*args)
        results.extend(
            torch.multiprocessing.reductions.StorageWeakRef(t.untyped_storage()) for t in made.values()
        )
        most.append(sum(not one.expired() for one in results))
        return made

    monkeypatch.setattr(hf_import, "_run", counted)
    imported(folder, tmp_path / "run")
    assert len(most) >= 3 * 8 and max(most) == 2
    assert_loads_as_pretrained(type(model), folder, tmp_path / "run")


def test_names_that_fit_are_imported_as_they_are(tmp_path):
    folder = saved(gpt2(), tmp_path / "model")
    assert imported(folder, tmp_path / "run")["said"] == ""
    assert_equal(mc.load(tmp_path / "run")["model"], load_file(folder / "model.safetensors"))


@pytest.mark.parametrize("way", ["--as-stored", "--strip-prefix=none.", "the file"])
def test_the_stored_names_can_be_kept(tmp_path, way):
    file = saved(qwen3_moe(), tmp_path / "model") / "model.safetensors"
    source, options = (file, []) if way == "the file" else (file.parent, [way])
    assert imported(source, tmp_path / "run", *options)["said"] == ""
    assert_equal(mc.load(tmp_path / "run")["model"], load_file(file))


def test_another_class_can_be_chosen(tmp_path):
    folder = saved(bert(), tmp_path / "model", old_bert)
    assert "cls.predictions.bias" in imported(folder, tmp_path / "a", "--architecture", "BertModel")["said"]
    assert_loads_as_pretrained(hf.BertModel, folder, tmp_path / "a")
    said = imported(folder, tmp_path / "b", "--architecture=BertForTokenClassification", "--key=net")["said"]
    assert "strict=False: 'classifier.weight', 'classifier.bias'" in said
    assert "bert.embeddings.LayerNorm.weight" in mc.load(tmp_path / "b")["net"]
    for name, cause in ("Bert", "has no model 'Bert'"), ("GPT2Model", "not those of a GPT2Model"):
        refused = attempt("import", folder, tmp_path / "c", "--architecture", name)
        assert refused.status and cause in " ".join(refused.err.split()) and not (tmp_path / "c").exists()
    assert attempt("import", folder / "model.safetensors", tmp_path / "c", "--architecture=BertModel").status


def test_a_dtype_that_differs_from_the_config_is_kept(tmp_path):
    folder = saved(qwen3_moe(), tmp_path / "model", dtype="bfloat16")
    assert "cast=True" in imported(folder, tmp_path / "run")["said"]
    assert {value.dtype for value in mc.load(tmp_path / "run")["model"].values()} == {torch.float32}
    assert_loads_as_pretrained(hf.Qwen3MoeForCausalLM, folder, tmp_path / "run", cast=True)


def test_tied_weights_that_differ_stay_apart(tmp_path):
    folder = saved(t5(), tmp_path / "model", lambda old: old_t5(old) | {"lm_head.weight": torch.rand(32, 16)})
    assert "other values for them: 'lm_head.weight'." in imported(folder, tmp_path / "run")["said"]
    ours = t5()
    with pytest.raises(mc.StateMismatch, match=r"lm_head.weight.* a Parameter of its own"):
        mc.load_into({"model": ours}, tmp_path / "run")
    ours.lm_head.weight = torch.nn.Parameter(torch.empty(32, 16))
    mc.load_into({"model": ours}, tmp_path / "run")
    assert_equal(ours.state_dict(), hf.T5ForConditionalGeneration.from_pretrained(folder).state_dict())


OWN_CODE = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"architectures": ["Model"], "model_type": "own", "auto_map": OWN_CODE}, "has no model 'Model'"),
        ({"architectures": None}, "names no class"),
        ({"quantization_config": {"quant_method": "fp8"}}, "is quantized"),
        ({"num_experts": 5, "num_local_experts": 5}, "has the shape"),
        ({}, "needs transformers"),
    ],
)
def test_what_cannot_be_converted_keeps_its_names(tmp_path, monkeypatch, config, cause):
    folder = saved(qwen3_moe(), tmp_path / "model", **config)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    if not config:
        monkeypatch.setitem(sys.modules, "transformers", None)
    said = imported(folder, tmp_path / "run")["said"]
    assert "keep their stored names" in said and cause in said and not (tmp_path / "ran").exists()
    assert_equal(mc.load(tmp_path / "run")["model"], load_file(folder / "model.safetensors"))


def test_a_kernel_that_the_config_names_is_not_fetched(tmp_path):
    folder = saved(qwen3_moe(), tmp_path / "model", attn_implementation="nobody/kernel")
    assert "72 of the weights" in imported(folder, tmp_path / "run")["said"]


def assert_merges(root, tuned):
    with pytest.warns(mc.CheckpointWarning, match="must be what it was trained on"):
        mithril_json("export", root, root.parent / "merged", "--format", "hf", "--merge")
    merged = type(tuned.get_base_model()).from_pretrained(root.parent / "merged")
    torch.testing.assert_close(merged.state_dict(), tuned.merge_and_unload().state_dict())


def lora(base, **options):
    import peft

    return peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, **options))


@pytest.mark.parametrize(
    ("make", "kind", "options"),
    [
        (gpt2, "GPT2LMHeadModel", {"task_type": "CAUSAL_LM", "fan_in_fan_out": True, "use_dora": True}),
        (bert, "BertForSequenceClassification", {"task_type": "SEQ_CLS"}),
        (qwen3_moe, "Qwen3MoeForCausalLM", {"target_modules": ["q_proj", "down_proj"]}),
    ],
)
def test_an_adapter_loads_into_its_peft_model(tmp_path, make, kind, options):
    base, folder = saved(make(), tmp_path / "base"), tmp_path / "adapter"

    def fresh(seed):
        torch.manual_seed(0)
        model = lora(getattr(hf, kind).from_pretrained(base), **options)
        torch.manual_seed(seed)
        for parameter in filter(lambda one: one.requires_grad, model.parameters()):
            torch.nn.init.normal_(parameter)
        return model

    (tuned := fresh(1)).save_pretrained(folder)
    said = imported(folder, tmp_path / "run")["said"]
    assert said.startswith("the step has the adapter's weights and not its base's")
    with pytest.warns(mc.CheckpointWarning):
        mc.load_into({"model": (ours := fresh(2))}, tmp_path / "run", strict=False)
    assert_equal(ours.state_dict(), tuned.state_dict())
    with pytest.warns(mc.CheckpointWarning, match="no tokenizer"):
        mithril_json("export", tmp_path / "run", tmp_path / "out", "--format", "hf")
    assert_equal(*(load_file(one / "adapter_model.safetensors") for one in (tmp_path / "out", folder)))
    assert_merges(tmp_path / "run", tuned)
    shutil.rmtree(base)
    assert attempt("import", folder, tmp_path / "other", "--architecture", kind).status
    said = imported(folder, tmp_path / "other")["said"]
    assert "keep their stored names" in said and "config.json of its base" in said
    assert_equal(mc.load(tmp_path / "other")["model"], load_file(folder / "adapter_model.safetensors"))


def test_an_adapter_keeps_its_resized_embeddings(tmp_path):
    base = hf.GPT2LMHeadModel.from_pretrained(saved(gpt2(), tmp_path / "base"))
    base.resize_token_embeddings(35, mean_resizing=False)
    (tuned := lora(base, task_type="CAUSAL_LM", fan_in_fan_out=True)).save_pretrained(
        folder := tmp_path / "in"
    )
    imported(folder, tmp_path / "run")
    with pytest.warns(mc.CheckpointWarning, match="35 rows"):
        mithril_json("export", tmp_path / "run", tmp_path / "out", "--format", "hf")
    assert_equal(*(load_file(one / "adapter_model.safetensors") for one in (tmp_path / "out", folder)))
    assert_merges(tmp_path / "run", tuned)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": "pissa"}))
    imported(folder, tmp_path / "pissa")
    refused = attempt("export", tmp_path / "pissa", tmp_path / "refused", "--format", "hf", "--merge")
    assert "nothing to merge into" in " ".join(refused.err.split())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return folder, train(None, folder, scaler=True)


@pytest.mark.parametrize("step", [1, long_only(4)])
def test_a_trainers_folder_resumes_exactly(tmp_path, trained, step):
    folder, uninterrupted = trained[0] / f"checkpoint-{step}", trained[1]
    report = imported(folder, tmp_path / "run")
    assert (report["step"], report["said"]) == (step, "")
    assert report["keys"] == ["model", "optim", "sched", "scaler", "trainer", "data"]
    with warnings.catch_warnings(action="error", category=mc.CheckpointWarning):
        ours = train(None, tmp_path / "out", root=tmp_path / "run", scaler=True, save_strategy="no")
    assert ours == train(None, tmp_path / "out", resume=folder, scaler=True, save_strategy="no")
    assert ours == uninterrupted


def test_an_adapters_training_resumes_exactly(tmp_path):
    base = saved(gpt2(), tmp_path / "base")

    def make():
        return lora(hf.GPT2LMHeadModel.from_pretrained(base), task_type="CAUSAL_LM", fan_in_fan_out=True)

    uninterrupted = train(None, tmp_path / "out", make=make)
    assert "optim" in imported(tmp_path / "out/checkpoint-6", tmp_path / "run")["keys"]
    options = {"make": make, "keywords": {"strict": False}, "save_strategy": "no"}
    with pytest.warns(mc.CheckpointWarning, match="wte"):
        assert train(None, tmp_path / "ours", root=tmp_path / "run", **options) == uninterrupted


@pytest.mark.parametrize("against_the_trainers_resume", [False, long_only(True)])
def test_on_two_ranks(tmp_path, against_the_trainers_resume):
    """One launch: a load into FSDP2, and a Trainer whose ranks each have their own generators."""
    folder = saved(qwen3_moe(), tmp_path / "model")
    imported(folder, tmp_path / "weights")
    with closing(Launcher()) as launcher:
        job = launcher.job("aa")
        for whole in job.call(pretrained.load_sharded, tmp_path / "weights"):
            assert_equal(whole, hf.Qwen3MoeForCausalLM.from_pretrained(folder).state_dict())
        job.call(pretrained.name_ranks)
        options = {"make": pretrained.moe_with_dropout}
        uninterrupted = job.call(train, tmp_path / "out", **options)
        folder = tmp_path / "out/checkpoint-6"
        assert imported(folder, tmp_path / "run")["step"] == 6
        ours = job.call(train, tmp_path / "ours", root=tmp_path / "run", save_strategy="no", **options)
        assert ours == uninterrupted
        if against_the_trainers_resume:  # That does not fuse experts.
            job.call(train, tmp_path / "gpt2")
            imported(dense := tmp_path / "gpt2/checkpoint-6", tmp_path / "dense")
            theirs = job.call(train, tmp_path / "theirs", resume=dense, save_strategy="no")
            assert job.call(train, tmp_path / "ours", root=tmp_path / "dense", save_strategy="no") == theirs
        assert [rank.warnings for rank in job] == [[], []]
    assert_loads_as_pretrained(hf.Qwen3MoeForCausalLM, folder, tmp_path / "run", step=6)
    with pytest.warns(mc.CheckpointWarning, match="data"):
        loaded = mc.load(tmp_path / "run", 6)
    assert_same(loaded["optim"]["state"], torch.load(folder / "optimizer.pt")["state"])


@pytest.mark.parametrize("option", ["--step=0", "--key=model", "--as-stored"])
def test_a_trainers_weights_can_be_taken_alone(tmp_path, trained, option):
    report = imported(trained[0] / "checkpoint-3", tmp_path / "run", option)
    assert (report["step"], report["keys"]) == (0, ["model"]) and "not its optimizer" in report["said"]


class Runs:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return os.mkdir, (str(self.mark),)


def test_what_a_trainers_folder_does_not_bring_is_named(tmp_path, trained):
    folder = shutil.copytree(trained[0] / "checkpoint-3", tmp_path / "checkpoint-3")
    (folder / "optimizer.pt").unlink()
    (folder / "global_step3").mkdir()
    for name in ("scaler.pt", "rng_state.pth", "training_args.bin"):
        torch.save(Runs(tmp_path / "ran"), folder / name)
    counters = json.loads((folder / "trainer_state.json").read_text()) | {"best_model_checkpoint": "old/best"}
    (folder / "trainer_state.json").write_text(json.dumps(counters))
    report = imported(folder, tmp_path / "run")
    assert report["keys"] == ["model", "sched", "trainer", "data"] and not (tmp_path / "ran").exists()
    for named in ("left out: global_step3", "no optimizer", "scaler.pt is left", "rng_state.pth", "old/best"):
        assert named in report["said"]
    with pytest.raises(mc.StateMismatch, match="optim"):
        train(None, tmp_path / "out", root=tmp_path / "run")
    with pytest.warns(mc.CheckpointWarning, match="optim"):
        ended = train(None, tmp_path / "out", root=tmp_path / "run", keywords={"strict": False})
    assert ended["sched"] == trained[1]["sched"]
    (folder / "trainer_state.json").write_text("{")
    assert "trainer_state.json" in attempt("import", folder, tmp_path / "other").err
    (folder / "model.safetensors").unlink()
    assert "zero_to_fp32.py" in attempt("import", folder, tmp_path / "other").err


def test_a_rank_gets_the_generator_of_the_gpu_that_it_drew_from(tmp_path, trained):
    """The states are made up, in CUDA's form: a seed and an offset."""
    folder = shutil.copytree(trained[0] / "checkpoint-3", tmp_path / "checkpoint-3")
    devices = [torch.tensor([42, offset]).view(torch.uint8) for offset in (0, 512, 0)]
    generators = torch.load(folder / "rng_state.pth", weights_only=False)
    torch.save(generators | {"cuda": devices, "xla": 1}, folder / "rng_state.pth")
    assert "generators of xla are left out" in imported(folder, tmp_path / "run")["said"]
    assert mc.load(tmp_path / "run")["data"]["rng"]["cuda"] == devices[1].numpy().tobytes()


@pytest.mark.long
@pytest.mark.skipif(not IS_LONG, reason="it downloads 1 GB")
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"]
)
def test_published_models(tmp_path, monkeypatch, name):
    from huggingface_hub import snapshot_download

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    imported(folder, tmp_path / "run")
    kind = getattr(hf, hf.AutoConfig.from_pretrained(folder).architectures[0])
    assert_loads_as_pretrained(kind, folder, tmp_path / "run")
