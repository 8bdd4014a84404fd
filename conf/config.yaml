# Later entries win, and the command line wins over all of them.
defaults:
  - schema # trainer/config/schema.py, and the options that the recipe's class declares
  - recipe: null # recipe=NAME selects recipe/NAME.yaml, if there is one
  - user_file # --config FILE, or the user's conf/config.yaml
  - _self_
