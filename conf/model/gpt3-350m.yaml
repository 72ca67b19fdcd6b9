# GPT-3 Medium.
defaults: [gpt3-125m]
config: {num_hidden_layers: 24, hidden_size: 1024, ffn_dim: 4096, num_attention_heads: 16}
