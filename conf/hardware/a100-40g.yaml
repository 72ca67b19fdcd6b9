device: cuda
match: A100.*40GB
memory_gib: 40
tflops: {fp32: 19.5, tf32: 156, fp16: 312, bf16: 312}
