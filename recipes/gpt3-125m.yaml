# GPT-3 Small on 300B tokens.
model: gpt3-125m
cluster: {nodes: 1}
data: {tokenizer: openai-community/gpt2, seq_len: 2048}
optimizer: {lr: 6e-4, warmup_share: 0.00125}
train: {tokens: 3e11, global_batch: 256}
