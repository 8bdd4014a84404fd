"""GPT-2 as other tools train it, and written by hand. Each function returns its stopwatch, which counts tokens.

`benchmarks.gpt2` runs this file once for each of them.
"""

import math
import sys
import tempfile
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.data import DataLoader

from benchmarks.harness import Stopwatch, fit_lightning
from trainer import torch_compat
from trainer.speedups.compiler import stop_compile_workers

# Without a GPU, a tiny model only shows that the benchmark runs.
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
BATCH = 32 if DEVICE == "cuda" else 2
LENGTH = 1024 if DEVICE == "cuda" else 16
_SIZES: dict[str, Any] = {} if DEVICE == "cuda" else {"n_layer": 2, "n_embd": 24}
_NO_DROPOUT: dict[str, Any] = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
CONFIG = transformers.GPT2Config(**_SIZES, **_NO_DROPOUT, use_cache=False)
LEARNING_RATE = 5e-5


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.project(hidden).unflatten(-1, (3, CONFIG.n_head, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class HandWritten(nn.Module):
    """With the vocabulary padded to a multiple of 64, and the loss inside what is compiled."""

    def __init__(self) -> None:
        super().__init__()
        width = CONFIG.n_embd
        self.tokens = nn.Embedding(64 * math.ceil(CONFIG.vocab_size / 64), width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(LENGTH, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(CONFIG.n_layer)), nn.LayerNorm(width))

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        logits = self.blocks(self.tokens(inputs) + self.positions) @ self.tokens.weight.T
        return cross_entropy(logits.flatten(0, 1), targets.flatten())


def hand_written() -> Stopwatch:
    torch.backends.cuda.matmul.allow_tf32 = True
    model = HandWritten().to(DEVICE)
    compiled = torch.compile(model)
    optimizer = _adamw(model)

    def step(batch: Tensor) -> None:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = compiled(*batch)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    batch = torch.randint(CONFIG.vocab_size, (2, BATCH, LENGTH), device=DEVICE)
    return _stopwatch().run(repeat(batch), step)


def with_hugging_face(tokens: Path) -> Stopwatch:
    watch = _stopwatch()

    class Tick(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            watch.tick()

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            max_steps=watch.total,
            learning_rate=LEARNING_RATE,
            weight_decay=0.1,
            optim="adamw_torch_fused",
            bf16=True,
            tf32=DEVICE == "cuda" or None,
            torch_compile=True,
            use_cpu=DEVICE == "cpu",
            dataloader_num_workers=2,
            logging_nan_inf_filter=False,  # It waits for the GPU at each step.
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        samples: Any = [{"input_ids": sequence, "labels": sequence} for sequence in _sequences(tokens)]
        transformers.Trainer(_model(), arguments, train_dataset=samples, callbacks=[Tick()]).train()
    return watch


def with_lightning(tokens: Path) -> Stopwatch:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model: Any = torch.compile(_model())

        def training_step(self, batch: Tensor) -> Tensor:
            return self.model(input_ids=batch, labels=batch).loss

        def on_before_optimizer_step(self, _: Any) -> None:
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)  # Lightning's own clipping refuses a fused optimizer.

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return _adamw(self)

    torch.backends.cuda.matmul.allow_tf32 = True
    sequences: Any = _sequences(tokens)
    loader = DataLoader(sequences, BATCH, shuffle=True, num_workers=2, pin_memory=True, drop_last=True)
    return fit_lightning(Module(), loader, _stopwatch())


def _model() -> nn.Module:
    model: Any = transformers.GPT2LMHeadModel(CONFIG)
    model.loss_type = "ForCausalLM"  # Otherwise it warns inside the compiled step, which breaks the graph.
    return model


def _sequences(tokens: Path) -> Tensor:
    return torch.from_numpy(np.fromfile(tokens, np.uint16).astype(np.int64)).view(-1, LENGTH)


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0.1, fused=True)


def _stopwatch() -> Stopwatch:
    return Stopwatch(10, 50, BATCH * LENGTH)


def main(name: str, folder: Path) -> None:
    """Compile, say so with a file, and wait for the end of the standard input. Then train, and write the rate."""

    def wait_for_turn(*_: Any) -> None:
        if not sys.stdin.closed:
            torch.cuda.empty_cache()
            (folder / f"{name}.compiled").touch()
            sys.stdin.read()
            sys.stdin.close()

    tokens = folder / "train.bin"
    measure = {
        "hand_written": hand_written,
        "hugging_face": lambda: with_hugging_face(tokens),
        "lightning": lambda: with_lightning(tokens),
    }
    torch_compat.compile_callbacks.register_end_callback(wait_for_turn)
    with torch_compat.compiling_backward_early():  # The code is the same, and no activations are held meanwhile.
        (folder / f"{name}.rate").write_text(str(measure[name]().rate))
    stop_compile_workers()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
