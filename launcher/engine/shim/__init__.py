"""Puts the recipe in force in a script that drives DeepSpeed itself, or through Accelerate or Trainer."""
