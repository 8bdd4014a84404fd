"""Built-in recipes, installed as `trainer.recipes`. They use only the public API."""
