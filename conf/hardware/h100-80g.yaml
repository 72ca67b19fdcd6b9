device: cuda
match: H100 80GB
memory_gib: 80
tflops: {fp32: 67, tf32: 495, fp16: 989, bf16: 989}
