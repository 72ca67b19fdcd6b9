# Everything in FP32.
format: fp32
