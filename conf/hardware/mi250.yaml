device: cuda
match: MI250
memory_gib: 64
tflops: {fp32: 45.3, fp16: 181, bf16: 181}
