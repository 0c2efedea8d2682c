"""From a command to a recipe, from a recipe to an environment; and the staging of projects."""
