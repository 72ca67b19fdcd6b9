# GPT-3 13B.
defaults: [gpt3-125m]
config: {num_hidden_layers: 40, hidden_size: 5120, ffn_dim: 20480, num_attention_heads: 40}
