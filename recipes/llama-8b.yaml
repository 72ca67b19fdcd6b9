# Llama 3 8B on 15T tokens.
model: llama-8b
precision: bf16
cluster: {nodes: 32}
data: {tokenizer: meta-llama/Meta-Llama-3-8B, seq_len: 8192}
optimizer: {lr: 3e-4, warmup_share: 0.002}
train: {tokens: 1.5e13, global_batch: 512}
