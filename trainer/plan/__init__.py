"""Every `auto` resolved, with its reason. Pure functions of the config and the facts."""
