# GPT-3 Medium on 300B tokens.
model: gpt3-350m
cluster: {nodes: 1}
data: {tokenizer: openai-community/gpt2, seq_len: 2048}
optimizer: {lr: 3e-4, warmup_share: 0.00125}
train: {tokens: 3e11, global_batch: 256}
