"""The whole step, optimizer included, as CUDA graphs: one, and one more after each exchange with other ranks."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch

from trainer.data.batches import Batch, Part, leaves, map_tensors, tensors
from trainer.training.step import Losses, Step

_CAPTURABLE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


def graph_obstacle(step: Step, batch: Batch) -> str | None:
    """What rules out a graph, as far as the optimizers and the batch show."""
    for optimizer in (stage.update.optimizer for stage in step.stages):
        if type(optimizer) not in _CAPTURABLE or not all(group.get("fused") for group in optimizer.param_groups):
            return f"{type(optimizer).__name__} here isn't torch's fused SGD, Adam or AdamW"
    if step.weighting.counts_items or (step.weighting.varies and step.weighting.ranks > 1):
        return "each batch's samples or items are counted on the host"
    if not all(isinstance(leaf, torch.Tensor) and leaf.is_cuda for part in batch for leaf in leaves(part.data)):
        return "the batch holds values that aren't tensors"
    return None


class StepGraph:
    def __init__(self, step: Step, batch: Batch, mark: Callable[[str], None]) -> None:
        """Capture on the shapes of `batch`. Nothing runs until `replay`."""
        static = [Part(map_tensors(torch.clone, part.data), part.size) for part in batch]
        self._inputs = tensors(static)
        self._shapes = [tensor.shape for tensor in self._inputs]
        for group in (group for stage in step.stages for group in stage.update.optimizer.param_groups):
            group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32, device=self._inputs[0].device)
            if "capturable" in group:
                group["capturable"] = True
        self._pieces: list[Callable[[], None]] = []
        pool, capture = torch.cuda.graph_pool_handle(), ExitStack()

        def begin() -> None:
            self._pieces.append((graph := torch.cuda.CUDAGraph()).replay)
            # thread_local: the prefetch and reporter threads go on using CUDA meanwhile.
            capture.enter_context(torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"))

        def leave_out(exchange: Callable[[], None]) -> None:
            capture.close()
            self._pieces += [exchange, partial(mark, "graph")]
            begin()

        with capture:
            begin()
            self._losses = step(static, leave_out)

    def replay(self, batch: Batch) -> Losses | None:
        """None if the batch has other shapes."""
        inputs = tensors(batch)
        if [tensor.shape for tensor in inputs] != self._shapes:
            return None
        torch._foreach_copy_(self._inputs, inputs)
        for piece in self._pieces:
            piece()
        return {name: loss.clone() for name, loss in self._losses.items()}
