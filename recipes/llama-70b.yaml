# Llama 3 70B on 15T tokens.
model: llama-70b
precision: bf16
cluster: {nodes: 64}
data: {tokenizer: meta-llama/Meta-Llama-3-8B, seq_len: 8192}
optimizer: {lr: 1.5e-4, warmup_share: 0.002}
train: {tokens: 1.5e13, global_batch: 512}
