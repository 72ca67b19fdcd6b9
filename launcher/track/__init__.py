"""Where a run's figures go: metrics.jsonl, the terminal and W&B."""
