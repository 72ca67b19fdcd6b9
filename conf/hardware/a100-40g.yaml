# NVIDIA A100 SXM 40 GB, with NVSwitch and 8 x 200 Gb/s InfiniBand a node.
defaults: [a100-80g]
match: A100.*40GB
memory_gib: 39.4
memory_gb_per_s: 1555
