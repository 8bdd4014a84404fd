"""The plain training loop that benchmarks/watch_cost.py times. It runs as many steps as it is asked for."""

import sys
import time
from collections.abc import Generator
from functools import lru_cache
from multiprocessing.connection import Connection

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 2048 if DEVICE == "cuda" else 256


@lru_cache(maxsize=1)
def inputs(rows: int) -> torch.Tensor:
    return torch.randn((rows, WIDTH) if rows else (8, 8), device=DEVICE)


def train(model: nn.Module) -> Generator[None, int, None]:
    """Takes a step for each `send` of a number of rows. It reads each loss, so a GPU hides none of the host's time."""
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), lr=1e-6)
    loader = DataLoader(TensorDataset(torch.ones(100_000)), batch_size=1)
    while True:
        for (scale,) in loader:
            rows = yield
            loss = (model(inputs(rows)) * scale.to(DEVICE)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    torch.manual_seed(0)
    layers = [layer for _ in range(8) for layer in (nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU())]
    computing = train(nn.Sequential(*layers))
    trivial = train(nn.Linear(8, 8))
    start = time.perf_counter()
    next(trivial)
    next(computing)
    computing.send(8)  # The libraries load now, in all the processes at once.
    first_step_seconds = time.perf_counter() - start

    device = torch.cuda.get_device_name() if DEVICE == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    connection.send((f"{device}, torch {torch.__version__}", first_step_seconds))
    while True:
        rows, steps = connection.recv()
        start = time.perf_counter()
        for _ in range(steps):
            (computing if rows else trivial).send(rows)
        connection.send((time.perf_counter() - start) / steps)


if __name__ == "__main__":
    main()
