"""From the command line and YAML to frozen dataclasses. Hydra is used nowhere else."""
