# Llama 2 7B on 2T tokens.
model: llama-7b
precision: bf16
cluster: {nodes: 16}
data: {tokenizer: meta-llama/Llama-2-7b-hf, seq_len: 4096}
optimizer: {lr: 3e-4, eps: 1e-5, warmup_share: 0.0042}
train: {tokens: 2e12, global_batch: 1024}
