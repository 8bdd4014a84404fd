"""Built-in Hydra configs, installed as `trainer.conf`."""
