"""A PyTorch trainer that runs at the hardware's limit, or shows where each rank's time went."""

from trainer.messages import UserError, notice, suggest
from trainer.monitor import Monitor
from trainer.recipe import Recipe, Update

__all__ = ["Monitor", "Recipe", "Update", "UserError", "notice", "suggest"]
