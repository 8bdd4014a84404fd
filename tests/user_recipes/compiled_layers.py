"""`layered`, with a forward that has a body and a head. Each graph that is compiled for it leaves a line in a file."""

import os

import torch
from layered import Layered, Net
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn.functional import cross_entropy


class Body(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.embedding = net.embedding
        self.blocks = net.blocks

    def forward(self, words):
        return Net.encode(self, words)


class Whole(Net):
    def __init__(self):
        super().__init__()
        self.body = Body(self)
        del self.embedding, self.blocks

    def forward(self, words, targets):
        return cross_entropy(self.head(self.body(words)).flatten(0, 1), targets.flatten())


class CompiledLayers(Layered):
    fails_on: int = -1  # the rank whose compile of backward fails

    def model(self):
        rank = int(os.environ.get("RANK", 0))

        def backward(graph, _):
            if rank == self.fails_on:
                raise RuntimeError("no kernel")
            return graph

        def backend(graph, inputs):
            with open(f"graphs{rank}", "a") as file:
                print("loss" if "cross_entropy" in graph.code else "block", file=file)
            return aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=backward)(graph, inputs)

        compile_ = torch.compile
        torch.compile = lambda function, **_: compile_(function, backend=backend)  # Inductor takes minutes.
        return Whole()

    def before_step(self, model, progress):
        model.requires_grad_()

    def loss(self, model, batch):
        return model(*batch)

    def pictures(self, model):
        return {}
