# One of the two dies of an AMD MI250, which ROCm shows as a GPU; 4 x 200 Gb/s of network a node.
device: cuda
match: MI250
gpus_per_node: 8
memory_gib: 64
host_memory_gib: 512
tflops: {fp32: 45.3, fp16: 181, bf16: 181}
efficiency: 0.6
memory_gb_per_s: 1638
link_gb_per_s: 100
network_gb_per_s: 75
host_link_gb_per_s: 18
