# Shards the optimizer state, the gradients and the weights.
zero: 3
