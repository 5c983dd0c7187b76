"""For the tests that export a sharded Trainer's run as a Hugging Face folder."""

from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from tests.support.commands import mithril


def tokenizer():
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a")))


def exported_model(folder):
    mithril("export", folder / "run", folder / "hf", "--format", "hf")
    assert AutoTokenizer.from_pretrained(folder / "hf").convert_tokens_to_ids("b") == 1
    return AutoModelForCausalLM.from_pretrained(folder / "hf")
