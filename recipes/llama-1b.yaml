# The benchmark's 1.5B Llama on 30B tokens.
model: llama-1b
precision: bf16
cluster: {nodes: 1}
data: {tokenizer: meta-llama/Meta-Llama-3-8B, seq_len: 4096}
optimizer: {lr: 3e-4, warmup_share: 0.01}
train: {tokens: 3e10, global_batch: 256}
