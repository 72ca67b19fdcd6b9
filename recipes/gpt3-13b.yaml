# GPT-3 13B on 300B tokens.
model: gpt3-13b
cluster: {nodes: 16}
data: {tokenizer: openai-community/gpt2, seq_len: 2048}
optimizer: {lr: 1e-4, warmup_share: 0.00125}
train: {tokens: 3e11, global_batch: 1024}
