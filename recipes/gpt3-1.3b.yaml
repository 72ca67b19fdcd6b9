# GPT-3 XL on 300B tokens.
model: gpt3-1.3b
cluster: {nodes: 2}
data: {tokenizer: openai-community/gpt2, seq_len: 2048}
optimizer: {lr: 2e-4, warmup_share: 0.00125}
train: {tokens: 3e11, global_batch: 512}
