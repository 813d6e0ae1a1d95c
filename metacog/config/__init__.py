"""From a recipe to the objects that it describes, in three stages.

1. `overrides` reads the recipe, the recipes that it extends and the overrides, and merges them into one tree.
2. `sweep` expands that tree into one tree for each cell.
3. `object_spec` resolves each cell's tree against the constructors that it names. `resolved` holds the result.

The first two stages do not import torch. `hyperparameters` saves a task's arguments in checkpoints, as such trees.
"""
