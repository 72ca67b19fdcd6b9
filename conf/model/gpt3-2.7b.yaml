# GPT-3 2.7B.
defaults: [gpt3-125m]
config: {num_hidden_layers: 32, hidden_size: 2560, ffn_dim: 10240, num_attention_heads: 32}
