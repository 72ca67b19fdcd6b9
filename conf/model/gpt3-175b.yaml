# GPT-3 175B.
defaults: [gpt3-125m]
config: {num_hidden_layers: 96, hidden_size: 12288, ffn_dim: 49152, num_attention_heads: 96}
