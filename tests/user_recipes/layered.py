"""A language model in miniature: repeated blocks, tied weights, and a mean over a varying number of tokens."""

import os

import numpy as np
import torch
from tokens import Tokens, sentences
from torch import nn
from torch.nn.functional import cross_entropy


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(5)
        self.linear = nn.Linear(5, 5)

    def forward(self, hidden):
        return hidden + self.linear(self.norm(hidden)).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 5)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.blocks[0].requires_grad_(False)
        self.head = nn.Linear(5, 7)
        self.head.weight = self.embedding.weight

    def encode(self, words, blocks=(0, 1, 2)):
        hidden = self.embedding(words)
        for number in blocks:
            hidden = self.blocks[number](hidden)
        return hidden


class Layered(Tokens):
    val_samples: int = 11
    skips_from: int = -1  # the step from which each rank leaves out another block
    habit: str = ""

    def dataset(self, split):
        words, targets = sentences(36 if split == "train" else self.val_samples)
        if self.habit == "masked" and split == "train":  # The second of two ranks has no targets in its first batch.
            targets[np.random.default_rng([0, 0]).permutation(36)[6:12]] = -100
        return list(zip(words, targets, strict=True))

    def model(self):
        self.blocks = (0, 1, 2)
        model = Net()
        if self.habit == "turns":
            model.other_bias = nn.Parameter(torch.zeros(7))
        return model.to("meta") if self.habit == "meta" else model

    def optimizer(self, model):
        return super(Tokens, self).optimizer(model)

    def before_step(self, model, progress):
        model.blocks[0].requires_grad_(progress.step >= self.unfreeze_at)
        if progress.step == self.skips_from:
            self.blocks = (0, 1 + int(os.environ["RANK"]))

    def loss(self, model, batch):
        if self.habit == "clamp":
            model.head.bias.data.clamp_(-0.01, 0.01)
        hidden = model.encode(batch[0], self.blocks)
        logits = model.head(hidden)
        if self.habit == "turns":  # The ranks use the bias in different micro-batches.
            self.calls = getattr(self, "calls", int(os.environ["RANK"])) + model.training
            logits = hidden @ model.head.weight.T + (model.head.bias if self.calls % 2 else model.other_bias)
        loss = cross_entropy(logits.flatten(0, 1), batch[1].flatten())
        if self.habit == "masked":
            counted = batch[1] != -100
            losses = cross_entropy(logits.transpose(1, 2), batch[1].clamp(min=0), reduction="none")
            loss = (losses * counted).sum() / counted.sum()
        return loss + sum(weight.square().sum() for weight in model.parameters()) if self.habit == "penalty" else loss

    def metrics(self, model, batch):
        """Each sample takes its own way through the blocks, as in generating text."""
        depths = [model.encode(words, (words % 3).tolist()[: int(words[0])]).sum() for words in batch[0]]
        return {"depth": torch.stack(depths)}

    def pictures(self, model):
        return {"hidden": model.encode(torch.arange(7, device=model.head.bias.device)).sigmoid()[None, None]}
