"""A causal model of transformers and its tokenizer: by the hub's name, from a folder, or from a config file."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from trainer import UserError, notice
from trainer.recipes.lm_loss import streamline

TINY = "tiny"  # a GPT-2 of half a million weights, which needs no download
BYTES = "bytes"  # a tokenizer with one token for each byte
TOP_K = 20
UNSHIFTED = ("trocr", "whisper", "xlnet")
END_OF_TEXT = "<|endoftext|>"


def require_transformers() -> None:
    if find_spec("transformers") is None:
        raise UserError(
            "recipe=lm needs transformers. Run `pip install transformers`, or install the trainer with its [hub] extra."
        )


def is_only_a_config(arch: str) -> bool:
    return arch == TINY or Path(arch).expanduser().is_file()


def load_config(arch: str) -> Any:
    import transformers

    if arch == TINY:
        sizes: dict[str, Any] = {"vocab_size": 257, "n_positions": 256, "n_embd": 128, "n_layer": 2, "n_head": 4}
        dropout: dict[str, Any] = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        return transformers.GPT2Config(**sizes, **dropout, bos_token_id=256, eos_token_id=256)
    with _explaining("recipe.arch", arch):
        config = transformers.AutoConfig.from_pretrained(_source(arch), trust_remote_code=False)
    # transformers would give BERT or BART a causal head too. BERT's sees the token that it is to predict.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    # The decoder of a translation model expects labels that are shifted already.
    is_half = type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING or config.model_type in UNSHIFTED
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or is_encoder or is_half:
        raise UserError(
            f"recipe.arch={arch} is a {config.model_type} model, which isn't a causal language model. "
            "Choose one like openai-community/gpt2."
        )
    return config


def load_model(arch: str, config: Any, pretrained: bool) -> Any:
    """In float32 and in training mode, whatever it was saved in."""
    from transformers import AutoModelForCausalLM

    if not pretrained:
        return _for_training(AutoModelForCausalLM.from_config(config, dtype=torch.float32))
    with _explaining("recipe.arch", arch, "To start from random weights, set recipe.pretrained=false."):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            _source(arch), config=config, dtype=torch.float32, output_loading_info=True
        )
    model, report = loaded
    if report["missing_keys"]:
        missing = sorted(report["missing_keys"])
        notice(f"WARNING: {arch} has no weights for {len(missing)} tensor(s), such as {missing[0]}. They are random.")
    return _for_training(model)


def _for_training(model: Any) -> Any:
    streamline(model)
    return model.train()


def load_tokenizer(name: str, key: str) -> Any:
    """`key` is the option that named it."""
    from transformers import AutoTokenizer

    if name == BYTES:
        return _byte_tokenizer()
    cure = f"Set recipe.tokenizer to a model's name or folder, or to {BYTES}."
    with _explaining(key, name, cure):
        tokenizer = AutoTokenizer.from_pretrained(_source(name), trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:  # Without its files, transformers makes an empty one.
        raise UserError(f"{key}={name} has no tokenizer. {cure}")
    return tokenizer


def fit_to_tokenizer(config: Any, tokenizer: Any) -> None:
    """Give a model that starts from random weights a row for each token, and the tokenizer's special tokens."""
    config.vocab_size = max(config.vocab_size, len(tokenizer))
    config.eos_token_id = tokenizer.eos_token_id
    config.bos_token_id = tokenizer.bos_token_id


def generate(model: Any, prompt: list[int], count: int, tokenizer: Any) -> list[int]:
    """The prompt, and up to `count` more tokens."""
    inputs = torch.tensor([prompt], device=model.device)
    tokens = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        do_sample=True,
        top_k=min(TOP_K, len(tokenizer)),
        max_new_tokens=count,
        pad_token_id=tokenizer.eos_token_id,
        remove_invalid_values=True,  # A model that has diverged is the trainer's to report.
        synced_gpus=False,  # Only one rank is here.
    )
    return tokens[0].tolist()


def _byte_tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END_OF_TEXT)


def _source(name: str) -> str:
    path = Path(name).expanduser()
    if not path.exists() and (name.startswith((".", "/", "~")) or name.endswith(".json")):
        raise FileNotFoundError("There is no such file or folder.")
    return str(path) if path.exists() else name


@contextmanager
def _explaining(key: str, name: str, cure: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        reason = " ".join(str(error).partition("\n\n")[0].split())
        cure = cure or "Give a name on the Hugging Face hub, a model's folder, or a config.json."
        raise UserError(f"Can't load {key}={name}: {reason.rstrip('.')}. {cure}") from None
