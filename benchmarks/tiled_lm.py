"""recipe=lm for a Llama whose weights are all cut from one random tensor, which takes seconds where drawing each takes
minutes. On the GPU each has memory of its own, and neither memory nor arithmetic depends on the values.
"""

from typing import Any

import torch
from torch import nn

from trainer.recipes.lm import Lm


class TiledLm(Lm):
    def model(self) -> nn.Module:
        with torch.device("meta"):
            model: Any = super().model()
        largest = max(weight.numel() for weight in model.parameters())
        values = torch.empty(largest).normal_(std=self.model_config.initializer_range)
        weights = {
            name: values[: weight.numel()].view(weight.shape) if weight.ndim > 1 else torch.ones(weight.shape)
            for name, weight in model.named_parameters()
        }
        model.load_state_dict(weights, assign=True)
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)  # Its buffers aren't in the state dict.
        return model
