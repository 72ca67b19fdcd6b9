# GPT-3 XL.
defaults: [gpt3-125m]
config: {num_hidden_layers: 24, hidden_size: 2048, ffn_dim: 8192, num_attention_heads: 16}
