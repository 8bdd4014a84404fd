"""The text of --help."""

from trainer.config import catalog
from trainer.config.compose import as_dict
from trainer.config.schema import Config
from trainer.config.typed import describe, flatten, spell, walk
from trainer.recipe import Recipe

COMMANDS = """\
torchrun -m trainer recipe=NAME [key=value ...]                       one process
torchrun --nproc-per-node=gpu -m trainer recipe=NAME [key=value ...]  DistributedDataParallel
torchrun -m trainer recipe=NAME strategy=dp [key=value ...]           DataParallel
python -m trainer recipe=NAME [key=value ...]                         the same as the first
python -m trainer report RUN_DIR [OTHER ...] [--markdown]             rebuild a report, or compare runs

  --cfg job      print the config and stop
  --config FILE  start from a YAML file, such as a run's config.yaml
  --multirun     run every combination of key=a,b,c in turn
"""


def help_text(config: Config | None, recipe: type[Recipe] | None) -> str:
    values = flatten(as_dict(config or Config()))
    lines = [COMMANDS, f"Recipes: {', '.join(catalog.recipe_names())}", "  or NAME for your own ./NAME.py", "", "Keys:"]
    for name, field in walk(Config):
        lines.append(f"  {f'{name}={spell(values[name])}':36} {field.metadata['about']} ({describe(field.type)})")
    if recipe is None:
        return "\n".join([*lines, "", "Add recipe=NAME to see that recipe's own options and defaults."])
    for name, (annotation, _) in catalog.recipe_options(recipe).items():
        lines.append(f"  {f'recipe.{name}=' + spell(values[f'recipe.{name}']):36} ({describe(annotation)})")
    return "\n".join([*lines, "", recipe.__doc__ or ""]).rstrip()
