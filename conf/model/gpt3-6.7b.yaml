# GPT-3 6.7B.
defaults: [gpt3-125m]
config: {num_hidden_layers: 32, hidden_size: 4096, ffn_dim: 16384, num_attention_heads: 32}
