# Shards the optimizer state and the gradients.
zero: 2
