device: cuda
match: H200
memory_gib: 140
tflops: {fp32: 67, tf32: 495, fp16: 989, bf16: 989}
