# GPT-3 175B on 300B tokens, in bf16 with FP32 norms, softmax, embedding and head.
model: gpt3-175b
precision: bf16
precision.fp32_layers: [norm, attention, embedding, head]
cluster: {nodes: 48}
data: {tokenizer: openai-community/gpt2, seq_len: 2048}
optimizer: {lr: 6e-5, warmup_share: 0.00125}
train: {tokens: 3e11, global_batch: 1536}
