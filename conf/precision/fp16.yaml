# fp16 with a dynamic loss scale; norms and the head in FP32.
format: fp16
