# A GPT-3 with OPT-30B's shape on 300B tokens.
model: gpt3-30b
cluster: {nodes: 32}
data: {tokenizer: openai-community/gpt2, seq_len: 2048}
optimizer: {lr: 1e-4, warmup_share: 0.00125}
train: {tokens: 3e11, global_batch: 2048}
