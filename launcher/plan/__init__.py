"""Config and ModelShape in, Plan out. Pure functions, no torch."""
