# GPT-3 6.7B on 300B tokens.
model: gpt3-6.7b
cluster: {nodes: 8}
data: {tokenizer: openai-community/gpt2, seq_len: 2048}
optimizer: {lr: 1.2e-4, warmup_share: 0.00125}
train: {tokens: 3e11, global_batch: 1024}
