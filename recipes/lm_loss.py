"""Lets a model of transformers compute its loss as cheaply as a hand-written one, with the same result.

Left alone it waits for the GPU at each step, to look for packed position ids. Once compiled it can't look, and builds
a mask that rules out flash attention. It also returns its logits, for which backward then makes a gradient of zeros.
"""

import sys
import threading
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from torch import Tensor, nn

# Their logits are the head's output as it is. Others scale or cap them, or add a term to the loss.
PLAIN_HEADS = ("gpt2", "gpt_neox", "llama", "mistral", "phi3", "qwen2", "qwen3")
# These say nothing about who attends to whom, as long as the model numbers the positions itself.
_SHAPE_ARGUMENTS = ("config", "inputs_embeds", "input_embeds", "position_ids", "cache_position")

_call = threading.local()  # DataParallel's replicas run in threads.


def next_token_loss(model: Any, tokens: Tensor) -> Tensor:
    """The model's own loss. Any other call of the model is left as transformers has it."""
    _call.is_for_loss = True
    try:
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss
    finally:
        _call.is_for_loss = False


def streamline(model: Any) -> None:
    """Make the model ready for `next_token_loss`. Its weights and its config stay as they are."""
    from transformers.activations import NewGELUActivation
    from transformers.masking_utils import create_causal_mask

    sparing_the_mask = partial(_causal_mask, create_causal_mask)
    # transformers guesses it from the class's name. For GPT-2 it can't, and then warns inside the compiled step.
    model.loss_type = getattr(model, "loss_type", None) or "ForCausalLM"
    for module in list(model.modules()):
        source = vars(sys.modules[type(module).__module__])
        if source.get("create_causal_mask") is create_causal_mask:
            source["create_causal_mask"] = sparing_the_mask
        for name, child in module.named_children():
            if type(child) is NewGELUActivation:  # The same function in eight steps, which autocast keeps in float32.
                setattr(module, name, nn.GELU("tanh"))
    model.__class__ = _without_logits(type(model))  # type: ignore[arg-type]


def _is_for_loss() -> bool:
    """Whether `next_token_loss` is running, whose sequences are whole and have no padding."""
    return getattr(_call, "is_for_loss", False)


def _causal_mask(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """None leaves it to SDPA's is_causal. Sliding windows and chunks get their masks from other functions."""
    if _is_for_loss() and not args:
        config = kwargs["config"]
        is_plain = all(value is None for name, value in kwargs.items() if name not in _SHAPE_ARGUMENTS)
        if is_plain and config._attn_implementation == "sdpa" and getattr(config, "is_causal", True):
            return None
    return create(*args, **kwargs)


@cache
def _without_logits(kind: Any) -> Any:
    """A subclass, since it is the model's forward that gets compiled."""
    from transformers.modeling_outputs import CausalLMOutput

    @wraps(kind.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_for_loss() or args or set(kwargs) != {"input_ids", "labels", "use_cache"}:
            return kind.forward(self, *args, **kwargs)
        if self.config.model_type not in PLAIN_HEADS:
            return CausalLMOutput(loss=kind.forward(self, **kwargs).loss)
        # Under FSDP the compiled graph starts after the blocks. In the model's own forward, it would end with logits.
        hidden = self.base_model(input_ids=kwargs["input_ids"], use_cache=False).last_hidden_state
        logits = self.get_output_embeddings()(hidden)
        return CausalLMOutput(loss=self.loss_function(logits, kwargs["labels"], vocab_size=self.config.vocab_size))

    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})
