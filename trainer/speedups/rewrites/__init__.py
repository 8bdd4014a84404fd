"""Patterns in a compiled model's graph that have a faster form than the one that torch.compile finds."""
