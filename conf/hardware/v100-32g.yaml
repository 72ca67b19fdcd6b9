device: cuda
match: V100.*32GB
memory_gib: 32
tflops: {fp32: 15.7, fp16: 125}
