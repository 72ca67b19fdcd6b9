# A 1.5B Llama in bf16.
model: llama-1b
precision: bf16
data: {seq_len: 2048}
optimizer: {lr: 3e-4}
train: {tokens: 3e10, global_batch: 512}
