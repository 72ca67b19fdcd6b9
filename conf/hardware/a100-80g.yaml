# NVIDIA A100 SXM 80 GB, with NVSwitch and 8 x 200 Gb/s InfiniBand a node.
device: cuda
match: A100.*80GB
gpus_per_node: 8
memory_gib: 79.1
host_memory_gib: 1024
tflops: {fp32: 19.5, tf32: 156, fp16: 312, bf16: 312}
efficiency: 0.76
memory_gb_per_s: 2039
link_gb_per_s: 230
network_gb_per_s: 150
host_link_gb_per_s: 12
