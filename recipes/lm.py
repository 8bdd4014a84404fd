"""Pre-trains or fine-tunes a causal language model of transformers, on packed sequences."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from trainer import Recipe, UserError, notice
from trainer.checkpoint.evaluated_run import ScoresNewData
from trainer.checkpoint.stored_paths import find_stored
from trainer.recipes import lm_files, lm_loss, lm_models, lm_text
from trainer.recipes.checks import check_range
from trainer.recipes.demo_data import demo_text
from trainer.shards import TokenShards
from trainer.shards.files import File
from trainer.shards.listing import split_by_name

DEFAULT_LENGTH = 1024
MOST_HELD_OUT_TOKENS = 10_000_000  # More would only make validation slower.
PROMPT_TOKENS = 16  # of the validation data, if there is no prompt


class Lm(ScoresNewData, Recipe):
    """data.path is a file, folder, glob or URL of text, JSON Lines, Parquet or token files."""

    arch: str = "openai-community/gpt2"  # a name on the hub, a folder, a config.json, or "tiny"
    pretrained: bool = True  # A config alone has no weights, and starts from random ones.
    tokenizer: str | None = None  # a name, a folder or "bytes"; by default the model's
    length: int | None = None  # tokens in a sequence
    column: str = "text"  # of JSON Lines and Parquet
    token_dtype: str | None = None  # of token files with no header
    val_path: str | None = None
    val_share: float = 0.01  # held out of the end, if there are no files to validate on
    prompt: str | None = None  # of the sample that follows each validation
    sample_tokens: int = 64

    item_name: ClassVar[str] = "tokens"
    reads_urls: ClassVar[bool] = True

    def __init__(self) -> None:
        lm_models.require_transformers()
        check_range("recipe.sample_tokens", self.sample_tokens, 0)
        if not 0 <= self.val_share < 1:
            raise UserError(f"recipe.val_share={self.val_share} must be 0 or more, and below 1.")
        self.arch = self._as_the_run_meant("arch")
        self.tokenizer = self._as_the_run_meant("tokenizer")
        self.model_config = lm_models.load_config(self.arch)
        self._has_weights = self.pretrained and not lm_models.is_only_a_config(self.arch)
        text_config = self.model_config.get_text_config()
        self._context = getattr(text_config, "max_position_embeddings", None) or 2**31
        self._length = min(DEFAULT_LENGTH, self._context) if self.length is None else self.length
        check_range("recipe.length", self._length, 2, self._context)

        self.text_tokenizer = self._load_tokenizer()  # `export` saves it with the model.
        if self.text_tokenizer is not None and not self._has_weights:
            lm_models.fit_to_tokenizer(text_config, self.text_tokenizer)
        self._vocabulary = text_config.vocab_size

    @classmethod
    def demo(cls, on_gpu: bool) -> dict[str, Any]:
        return {
            "recipe.arch": lm_models.TINY,
            "recipe.length": 64,
            "train.batch_size": 16,
            "optim.lr": 2e-3,
            "optim.warmup_steps": 20,
        }

    def dataset(self, split: str) -> Any:
        train, val = self._splits
        return train if split == "train" else val

    def model(self) -> nn.Module:
        return lm_models.load_model(self.arch, self.model_config, self._has_weights)

    def loss(self, model: Any, batch: Tensor) -> Tensor:
        """The model shifts the labels, and its own loss is compiled with it."""
        return lm_loss.next_token_loss(model, batch)

    def loss_items(self, batch: Tensor) -> int:
        """Every token but a sequence's first is predicted."""
        return batch[:, 1:].numel()

    def metrics(self, model: Any, batch: Tensor) -> dict[str, Tensor]:
        """All sequences have as many targets, so the mean of these is the mean over the tokens."""
        return {"loss": self.loss(model, batch).expand(len(batch))}

    def summarize(self, values: dict[str, Any]) -> dict[str, Tensor]:
        return {"perplexity": values["loss"].double().mean().exp()}

    def text_sample(self, model: Any) -> str | None:
        tokenizer = self.text_tokenizer
        if tokenizer is None or not self.sample_tokens:
            return None
        prompt = tokenizer(self.prompt)["input_ids"] if self.prompt else self._splits[1][0][:PROMPT_TOKENS].tolist()
        prompt = prompt[-(self._context // 2) :]
        count = min(self.sample_tokens, self._context - len(prompt))
        return tokenizer.decode(lm_models.generate(model, prompt, count, tokenizer))

    def metadata(self) -> dict[str, Any]:
        """With another vocabulary, the same numbers would be other words."""
        if self.text_tokenizer is None:
            return {}
        vocabulary = json.dumps(self.text_tokenizer.get_vocab(), sort_keys=True)
        return {"tokens": [hashlib.sha256(vocabulary.encode()).hexdigest()[:16]]}

    def _as_the_run_meant(self, option: str) -> Any:
        """For `evaluate` and `export` from another folder, where the option may be a relative path."""
        name = getattr(self, option)
        stored = self._stored_run
        if not stored or f"recipe.{option}" in stored.overridden or name in (lm_models.TINY, lm_models.BYTES):
            return name
        return find_stored(name, stored.checkpoint)

    def _load_tokenizer(self) -> Any:
        """None for a model that comes without one, which token files can do without."""
        if self.tokenizer:
            return lm_models.load_tokenizer(self.tokenizer, "recipe.tokenizer")
        if self.arch == lm_models.TINY:
            return lm_models.load_tokenizer(lm_models.BYTES, "recipe.tokenizer")
        source = str(Path(self.arch).absolute().parent) if lm_models.is_only_a_config(self.arch) else self.arch
        try:
            return lm_models.load_tokenizer(source, "recipe.arch")
        except UserError:
            if not all(map(lm_files.holds_tokens, self._files[0] + self._files[1])):
                raise
        notice(f"{self.arch} has no tokenizer, so no sample is generated. For one, set recipe.tokenizer.")
        return None

    @cached_property
    def _files(self) -> tuple[list[File], list[File]]:
        """Those to train on, and those to validate on."""
        if self.config.data.path is None:
            notice("This is a DEMO on Python's own manual. To train for real add data.path=FOLDER of text.")
        files = lm_files.find(self.config.data.path or demo_text())
        train, val = split_by_name(files)
        stored = self._stored_run
        if stored and stored.new_data and "recipe.val_path" not in stored.overridden:
            return [], val or train
        if not self.val_path:
            return train, val
        val = lm_files.find(self.val_path)
        return lm_files.without(train, val) or train, val  # Both may name one file, to see the model learn it by heart.

    @cached_property
    def _splits(self) -> tuple[Any, Any]:
        train_files, val_files = self._files
        stored = self._stored_run
        val = self._sequences(val_files) if val_files else None
        if stored and val is not None:
            return range(stored.checkpoint["samples"]), val  # Nothing is trained, so that needn't be tokenized.
        train = self._sequences(train_files)
        origin = f"{len(val_files):,} file(s)"
        if val is None and self.val_share and len(train) > 1:
            held_out = min(int(len(train) * self.val_share), MOST_HELD_OUT_TOKENS // self._length)
            train, val = train.hold_out(max(1, held_out))
            origin = "the end of them"
            if stored:
                stored.check_hold_out(len(train))
        validation = "none to validate on" if val is None else f"{len(val):,} to validate on from {origin}"
        notice(f"{len(train):,} sequences of {self._length:,} tokens from {len(train_files):,} file(s), {validation}.")
        return train, val

    def _sequences(self, files: list[File]) -> TokenShards:
        """A sequence's last token is the next one's first, so that each is predicted once."""
        paths = [file.name for file in files]
        if not lm_files.holds_tokens(files[0]):
            paths = [str(lm_text.tokenized(files, self.text_tokenizer, self.column))]
        sequences = TokenShards(paths, self._length, overlap=1, dtype=self.token_dtype, vocabulary=self._vocabulary)
        if not len(sequences):
            raise UserError(
                f"{files[0].name}{' and the other files' if files[1:] else ''}: too few tokens for one sequence of "
                f"{self._length:,}. Lower recipe.length, or add data."
            )
        return sequences
