"""An MLP for regression or classification on a table."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import TensorDataset

from trainer import Recipe, UserError, notice
from trainer.recipes.demo_data import demo_table
from trainer.recipes.table_encoding import Encoding, mean_and_spread
from trainer.recipes.table_files import find_column, read_table

MOST_AUTOMATIC_CLASSES = 20
EMBEDDING = 8


class Mlp(nn.Module):
    def __init__(self, encoding: Encoding, width: int, depth: int, outputs: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(encoding.table_rows, EMBEDDING) if encoding.categories else None
        inputs = len(encoding.scaling) + len(encoding.with_gaps) + EMBEDDING * len(encoding.categories)
        self.layers = nn.Sequential()
        for layer in range(depth):
            self.layers.extend([nn.Linear(width if layer else inputs, width), nn.ReLU()])
        self.layers.append(nn.Linear(width if depth else inputs, outputs))

    def forward(self, numbers: Tensor, codes: Tensor | None = None) -> Tensor:
        return self.layers(torch.cat([numbers, self.embedding(codes).flatten(1)], 1) if self.embedding else numbers)


class Tabular(Recipe):
    """data.path is a CSV or Parquet file, and recipe.target the column to predict."""

    target: str | None = None
    task: Literal["auto", "regression", "classification"] = "auto"
    ignore: tuple[str, ...] = ()
    decimal: Literal["auto", "point", "comma"] = "auto"
    val_share: float = 0.1
    width: int = 128
    depth: int = 2

    def __init__(self) -> None:
        if self.config.data.path is None:
            notice(
                "This is a DEMO on generated house prices. To train for real add data.path=FILE recipe.target=COLUMN."
            )
        if not 0 <= self.val_share < 1:
            raise UserError(f"recipe.val_share={self.val_share} must be at least 0 and below 1.")
        path = Path(self.config.data.path or demo_table()).expanduser()
        frame, self.target = read_table(path, self.target, {"point": ".", "comma": ","}.get(self.decimal))
        answers = frame.pop(self.target)
        frame = frame.drop(columns=[find_column(path, list(frame), name, "recipe.ignore") for name in self.ignore])
        order, held = np.random.default_rng(self.config.seed).permutation(len(frame)), int(len(frame) * self.val_share)
        self.rows = {"val": order[:held], "train": order[held:]}
        self.encoding = Encoding.fit(frame.iloc[self.rows["train"]])
        if not self.encoding.scaling and not self.encoding.categories:
            raise UserError(f"{path} has no column to predict {self.target} from. Check the file and recipe.ignore.")
        numbers, codes = self.encoding(frame)
        self.columns = [numbers, *[codes] * bool(self.encoding.categories), self._encode_target(answers)]

    @classmethod
    def demo(cls, on_gpu: bool) -> dict[str, Any]:
        return {"recipe.target": "price"}

    def dataset(self, split: str) -> TensorDataset | None:
        rows = self.rows[split]
        return TensorDataset(*(column[rows] for column in self.columns)) if len(rows) else None

    def model(self) -> nn.Module:
        return Mlp(self.encoding, self.width, self.depth, len(self.classes) or 1)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        *inputs, answers = batch
        return cross_entropy(model(*inputs), answers) if self.classes else mse_loss(model(*inputs), answers)

    def metrics(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        *inputs, answers = batch
        outputs = model(*inputs)
        if self.classes:
            return {"accuracy": outputs.argmax(1) == answers, "loss": cross_entropy(outputs, answers, reduction="none")}
        errors = outputs - answers
        r2 = {"r2": 1 - errors.square() / self.val_variance} if self.val_variance > 0 else {}
        return r2 | {"mae": errors.abs() * self.target_scaling[1], "loss": errors.square()}

    def metadata(self) -> dict[str, Any]:
        answers = {"classes": self.classes} if self.classes else {"target_scaling": self.target_scaling}
        return {"target": self.target, "encoding": dataclasses.asdict(self.encoding), **answers}

    def _encode_target(self, answers: pd.Series) -> Tensor:
        numeric, distinct = pd.api.types.is_numeric_dtype(answers), answers.nunique()
        if numeric and not np.isfinite(answers).all():
            raise UserError(f"{self.target} has an infinite value. Mend or empty that cell.")
        if not numeric and (self.task == "regression" or distinct > max(50, len(answers) / 2)):
            raise UserError(
                f"{self.target} holds text such as '{answers[0]}', not numbers or classes. Check recipe.target."
            )
        few_integers = (
            numeric and distinct <= min(MOST_AUTOMATIC_CLASSES, len(answers) / 4) and (answers % 1 == 0).all()
        )
        if self.task == "auto" and few_integers:
            notice(f"{self.target} has {distinct} whole values, taken as classes. recipe.task=regression changes that.")
        self.classes: list[Any] = []
        if not numeric or self.task == "classification" or (self.task == "auto" and few_integers):
            labels, classes = pd.factorize(answers, sort=True)
            self.classes = classes.tolist()
            return torch.tensor(labels)
        self.target_scaling = mean, spread = mean_and_spread(answers.iloc[self.rows["train"]])
        scaled = (answers - mean) / spread
        self.val_variance = float(scaled.iloc[self.rows["val"]].var(ddof=0))
        return torch.tensor(scaled.to_numpy(), dtype=torch.float32)[:, None]
