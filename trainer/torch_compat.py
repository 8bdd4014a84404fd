"""Every private name of torch that the trainer uses, so that a new release of torch is checked in one place.

All were checked on torch 2.8, 2.11 and 2.14, unless a comment says otherwise.
A test keeps such names out of the other modules.
"""

import ctypes
import functools
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch, _pytree

# Tensors and layers
copy_all = torch._foreach_copy_  # (targets, sources), in one kernel
lerp_all = torch._foreach_lerp_
multiply_all = torch._foreach_mul_
FUSED_ADAMS = ("_fused_adam_", "_fused_adamw_")  # in torch; each takes lists of tensors, and then only keywords
tree_leaves = _pytree.tree_leaves
BatchNorm = nn.modules.batchnorm._BatchNorm  # the base of all its kinds, as is the next
Dropout = nn.modules.dropout._DropoutNd


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each change in place."""
    return tensor._version


def is_initialized(module: nn.Module) -> bool:
    """Whether nn.Module's constructor has run."""
    return "_modules" in vars(module)


def set_children(module: nn.Module, children: Any) -> None:
    """Have the module keep its children in this mapping."""
    vars(module)["_modules"] = children


def has_forward_hooks(module: object) -> bool:
    return bool(getattr(module, "_forward_hooks", None) or getattr(module, "_forward_pre_hooks", None))


# {any key: hook}, for every module's call. Adding to it takes a tenth of the time that registering does.
global_forward_pre_hooks: dict[Any, Any] = nn.modules.module._global_forward_pre_hooks


def good_steps_in_a_row(scaler_state: dict[str, Any]) -> int:
    """From a GradScaler's state dict."""
    return int(scaler_state["_growth_tracker"])


LoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
LOADERS_NEXT = "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__"


def workers_of(loader_iterator: Any) -> list[Any]:
    """The processes behind iter(DataLoader)."""
    return loader_iterator._workers


def count_gpus_by_nvml() -> int:
    """Without starting CUDA. It is negative if NVML can't tell."""
    return torch.cuda._device_count_nvml()


# Autograd
current_autograd_node = torch._C._current_autograd_node


def after_backward(callback: Callable[[], None]) -> None:
    """Queue `callback` for the end of the backward pass that is running."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_by(node: Any, name: str) -> Any:
    """An argument that an autograd node keeps for backward."""
    value = getattr(node, f"_saved_{name}")
    if isinstance(value, int):
        return ctypes.c_int64(value).value  # torch 2.8 gives -100 as 2**64 - 100.
    return value


# The context in which torch.utils.checkpoint runs a block again, unless that is compiled or use_reentrant=True.
RECOMPUTATION = "torch.utils.checkpoint:_recomputation_hook"
next_node_number = torch.autograd._get_sequence_nr  # Each thread numbers the nodes that it makes.


def node_number(node: Any) -> int:
    return node._sequence_nr()


SHOWS_SAVED_TENSORS = hasattr(torch._C._autograd.SavedTensor, "data")  # torch 2.8 could only unpack them.


def saved_tensors(node: Any) -> list[torch.Tensor]:
    """What a node still keeps for backward. Nothing is unpacked, which would run a checkpoint's forward again."""
    saved: list[Any] = []
    node_type: Any = type(node)
    for name in _saved_tensor_names(node_type):
        with suppress(RuntimeError):  # A custom Function's, after backward has freed them.
            value = getattr(node, name)
            saved += value if isinstance(value, tuple) else [value]
    packed = [getattr(entry, "data", None) for entry in saved]
    return [tensor for tensor in packed if isinstance(tensor, torch.Tensor)]


@functools.cache
def _saved_tensor_names(node_type: Any) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


# Operators
TorchDispatchMode = _python_dispatch.TorchDispatchMode
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention
flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_backward
cpu_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
cudnn_rnn = torch.ops.aten._cudnn_rnn
cudnn_rnn_backward = torch.ops.aten._cudnn_rnn_backward


def fake_tensor_mode() -> Any:
    """Within it, tensors have shapes and no data. Its `from_tensor` makes such a one of a real one."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def higher_order_operators() -> Iterable[Any]:
    """Those that take functions, such as flex_attention and torch.cond."""
    return torch._ops._higher_order_ops.values()


# torch.compile
CompileError = torch._dynamo.exc.TorchDynamoException
compile_callbacks = torch._dynamo.callback_handler
CompiledModule = torch._dynamo.eval_frame.OptimizedModule
COMPILED_MODULES_CALL = "torch._dynamo.eval_frame:OptimizedModule.__call__"
frame_compiler = torch._C._dynamo.eval_frame.get_eval_frame_callback  # It returns None outside of compiled code.
CACHEABLE_FUNCTIONS = "unsafe_marked_cacheable_functions"  # an option of Inductor's: {function's name: its version}


def inductor(graph: torch.fx.GraphModule, inputs: Any, options: dict[str, Any]) -> Any:
    """What torch.compile's default backend does."""
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, inputs, config_patches=options)


_EARLY_BACKWARD = "force_non_lazy_backward_lowering"
CAN_COMPILE_BACKWARD_EARLY = hasattr(torch._functorch.config, _EARLY_BACKWARD)  # torch 2.8 can't.


def compiling_backward_early() -> Any:
    """A context in which a graph's backward is compiled with its forward, and not when it first runs."""
    return torch._functorch.config.patch({_EARLY_BACKWARD: True} if CAN_COMPILE_BACKWARD_EARLY else {})


@contextmanager
def eager_where_compile_fails(report: Callable[[BaseException], None]) -> Iterator[None]:
    """Within it, a function that fails to compile runs eagerly, and `report` gets the error in place of torch's log."""

    def is_logged(record: logging.LogRecord) -> bool:
        error = record.exc_info and record.exc_info[1]
        if error and record.levelno == logging.WARNING:
            report(error)
            return False
        return True

    log = logging.getLogger("torch._dynamo.convert_frame")
    log.addFilter(is_logged)
    try:
        with torch._dynamo.config.patch(suppress_errors=True), compiling_backward_early():
            yield
    finally:
        log.removeFilter(is_logged)


def never_compile(code: CodeType) -> None:
    torch._dynamo.eval_frame.skip_code(code)


def has_compiled() -> bool:
    """Whether this process has called torch.compile, which registers its backend at once."""
    backends = torch._dynamo.eval_frame.cached_backends
    return len(backends) > (id(None) in backends)  # torch.compiler.disable registers None.


def compile_workers_shutdown() -> Callable[[], None] | None:
    """What stops Inductor's worker processes, or None if it can't have started any."""
    module = sys.modules.get("torch._inductor.async_compile")
    return module.shutdown_compile_workers if module else None


# Several devices
broadcast_coalesced: Any = getattr(dist, "_broadcast_coalesced", None)  # A build may lack torch.distributed.

# Where the computing stream waits for a collective, apart from DDP's gradient exchange.
WAITS_FOR_OTHER_RANKS = (
    "torch.nn.parallel:DistributedDataParallel._sync_buffers",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.wait_for_unshard",
    "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._root_post_backward_final_callback",
    "torch.distributed.fsdp._runtime_utils:_post_backward_final_callback",
)


# Where FSDP starts a gather, which only on a CPU also waits for it.
FSDP_GATHER = "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.unshard"
# Where it waits on any device.
FSDP_EXCHANGES = (
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.wait_for_unshard",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup.post_backward",
    "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._root_post_backward_final_callback",
)


def forget_forward_order(root: Any) -> None:
    """Of the blocks under an FSDP root. Only a backward pass would otherwise clear it."""
    root._get_fsdp_state()._comm_ctx.post_forward_order.clear()


def mark_as_fsdps(modules: Iterable[nn.Module], is_fsdps: bool) -> None:
    """fully_shard sets this mark for torch.compile. With it, transformers' generate() waits for the other ranks."""
    for module in modules:
        vars(module)["_is_fsdp_managed_module"] = is_fsdps


def default_store() -> "dist.Store":
    return dist.distributed_c10d._get_default_store()


def fake_backend() -> str:
    """The name of the backend whose collectives send nothing. Importing its module registers it."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    return "fake"


def collectives_so_far() -> int:
    """In the default process group."""
    world: Any = dist.group.WORLD
    return world._get_sequence_number_for_group()


def remove_ddp_hooks(ddp: DistributedDataParallel) -> None:
    ddp._remove_autograd_hooks()


def hide_from_ddp(module: nn.Module, names: list[str]) -> None:
    """DDP then leaves these parameters and buffers alone."""
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)


def replicated_parameters(module: nn.Module) -> dict[str, Any]:
    """The copies of its own parameters that a layer of a DataParallel replica holds."""
    return vars(module).get("_former_parameters", {})


def list_as_parameters(module: nn.Module, tensors: dict[str, Any]) -> None:
    """Make `parameters()` give these, though they aren't leaves."""
    module._parameters.update(tensors)
