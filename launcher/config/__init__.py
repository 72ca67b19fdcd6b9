"""The typed schema, and composing it from groups, a recipe and overrides."""
