# A GPT-3 with OPT-66B's shape on 300B tokens.
model: gpt3-66b
cluster: {nodes: 32}
data: {tokenizer: openai-community/gpt2, seq_len: 2048}
optimizer: {lr: 8e-5, warmup_share: 0.00125}
train: {tokens: 3e11, global_batch: 1024}
