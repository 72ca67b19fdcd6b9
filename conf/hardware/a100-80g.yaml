device: cuda
match: A100.*80GB
memory_gib: 80
tflops: {fp32: 19.5, tf32: 156, fp16: 312, bf16: 312}
