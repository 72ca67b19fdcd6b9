"""`doctor`: holds a recipe against FP32, and finds the overrides that cure what is wrong."""
