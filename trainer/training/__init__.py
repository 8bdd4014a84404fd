"""The step, the loop and what surrounds them."""
