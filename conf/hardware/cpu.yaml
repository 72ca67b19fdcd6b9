# Processes in place of GPUs, for tests and the demo. Memory is not checked.
device: cpu
