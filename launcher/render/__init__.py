"""A plan as the files and tables that other programs and people read. Pure functions."""
