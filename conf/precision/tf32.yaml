# FP32 storage, with matrix products in TF32.
format: tf32
