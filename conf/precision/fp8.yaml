# bf16, with the products of the blocks' linear layers in fp8; norms and the head in FP32.
format: fp8
