# NVIDIA V100 SXM 32 GB, with NVLink and 4 x 100 Gb/s InfiniBand a node.
device: cuda
match: V100.*32GB
gpus_per_node: 8
memory_gib: 31.7
host_memory_gib: 512
tflops: {fp32: 15.7, fp16: 125}
efficiency: 0.6
memory_gb_per_s: 900
link_gb_per_s: 110
network_gb_per_s: 37
host_link_gb_per_s: 6
