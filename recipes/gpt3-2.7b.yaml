# GPT-3 2.7B on 300B tokens.
model: gpt3-2.7b
cluster: {nodes: 4}
data: {tokenizer: openai-community/gpt2, seq_len: 2048}
optimizer: {lr: 1.6e-4, warmup_share: 0.00125}
train: {tokens: 3e11, global_batch: 512}
