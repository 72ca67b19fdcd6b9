"""From a command line to a run folder, and from a run folder to running workers."""
