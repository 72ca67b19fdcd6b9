# Shards the optimizer state.
zero: 1
