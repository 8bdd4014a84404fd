"""Predicts the peak of a rank's GPU memory under FSDP, by taking one step on the CPU with tensors that hold no data.

The step shows the activations and the gradients. FSDP's own buffers are added as it allocates and frees them.
"""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainer import torch_compat
from trainer.data.trees import tensors


class Peak(NamedTuple):
    """Bytes, at the moment when their sum is highest."""

    state: int  # this rank's part of the weights, the gradients and the optimizer's state
    exchange: int  # gathered weights, and the buffers in which weights and gradients travel
    activations: int  # with the logits, autocast's copies of the weights, and the gradients that aren't exchanged yet


def shard_bytes(values: Iterable[torch.Tensor], ranks: int) -> int:
    """Of the first rank, which has the largest part of each."""
    return sum(math.ceil(len(value) / ranks) * value.nbytes // len(value) for value in values if value.numel())


class SimulatedRank(torch_compat.TorchDispatchMode):
    """Follows a model of fake tensors through forward and backward, as if `blocks` and the rest were sharded."""

    def __init__(self, model: nn.Module, blocks: list[nn.Module], ranks: int, state: int, accumulates: bool) -> None:
        """`state` is the bytes that the rank holds between steps, without gradients."""
        super().__init__()
        in_blocks = {parameter for block in blocks for parameter in block.parameters()}
        self._weights = {block: list(block.parameters()) for block in blocks}
        self._weights[model] = [parameter for parameter in model.parameters() if parameter not in in_blocks]
        self._model = model
        self._ranks = ranks
        self._accumulates = accumulates
        self._state = state
        if accumulates:  # The earlier micro-batches have left their gradients.
            self._state += shard_bytes((weight for weight in model.parameters() if weight.requires_grad), ranks)
        self._exchange: Counter[Any] = Counter()  # by the module that is gathered, or by the buffer's name
        self._activations = 0
        self._counted = weakref.WeakSet(value.untyped_storage() for value in [*model.parameters(), *model.buffers()])
        self._to_run_backward: list[nn.Module] = []
        self._in_backward: nn.Module | None = None
        self._peak = Peak(0, 0, 0)

    def peak_of(self, loss: Callable[[], torch.Tensor]) -> Peak:
        blocks = [module for module in self._weights if module is not self._model]
        hooks = [block.register_forward_pre_hook(lambda block, _: self._gather(block)) for block in blocks]
        hooks += [block.register_forward_hook(self._after_forward) for block in blocks]
        with self, _AsOnGpu():
            self._gather(self._model)
            total = loss()
            for hook in hooks:  # Activation checkpointing calls the blocks again.
                hook.remove()
            self._prefetch()
            total.backward()
            self._reduce(self._in_backward)
            self._reduce(self._model)
        return self._peak

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in (value.untyped_storage() for value in tensors(result)):
            if storage not in self._counted:
                self._counted.add(storage)
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, size: int) -> None:
        self._activations += size
        self._peak = max(self._peak, Peak(self._state, self._exchange.total(), self._activations), key=sum)

    def _hold(self, name: Any, size: int) -> None:
        self._exchange[name] = size
        self._count(0)

    def _whole_bytes(self, module: nn.Module) -> int:
        return self._ranks * shard_bytes(self._weights[module], self._ranks)

    def _gather(self, module: nn.Module) -> None:
        """The weights arrive in one buffer, and are copied out of it. A single rank needs no buffer."""
        if self._ranks > 1:
            self._hold("all-gather", self._whole_bytes(module))
        self._hold(module, self._whole_bytes(module))

    def _after_forward(self, block: nn.Module, inputs: Any, outputs: Any) -> None:
        if self._ranks > 1:
            self._hold(block, 0)
        self._to_run_backward.append(block)
        for value in tensors(outputs):
            if value.requires_grad:
                value.register_hook(lambda _: self._before_backward(block))
        for value in tensors(inputs)[:1]:
            if value.requires_grad:
                value.register_hook(lambda _: self._reduce(block) if self._in_backward is block else None)

    def _prefetch(self) -> None:
        has_next = self._to_run_backward and self._ranks > 1
        self._hold("all-gather", self._whole_bytes(self._to_run_backward.pop()) if has_next else 0)

    def _before_backward(self, block: nn.Module) -> None:
        if block is not self._in_backward:
            self._reduce(self._in_backward)
            self._in_backward = block
            self._gather(block)
            self._prefetch()

    def _reduce(self, module: nn.Module | None) -> None:
        """The gradients are copied into one buffer, which is kept until the next module's."""
        if module is None:
            return
        self._in_backward = None
        trained = [weight for weight in self._weights[module] if weight.grad is not None]
        part = shard_bytes(trained, self._ranks)
        self._hold(module, 0)
        self._hold("reduce-scatter", self._ranks * part)
        for weight in trained:
            weight.grad = None
        self._state += part
        self._count(0)
        if self._accumulates:  # It is added to the earlier ones, and freed.
            self._state -= part


class _AsOnGpu(TorchFunctionMode):
    """With dropout, the CPU's kernels keep much more for backward than a GPU's."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            return func(*args[:4], 0.0, *args[5:], **kwargs) if args[4:] else func(*args, **kwargs | {"dropout_p": 0.0})
        if func is functional.dropout and kwargs["training"] and kwargs["p"] and not kwargs["inplace"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return func(*args, **kwargs)
