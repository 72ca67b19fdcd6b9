# bf16, which needs no loss scale; norms and the head in FP32.
format: bf16
