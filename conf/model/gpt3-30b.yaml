# A GPT-3 with OPT-30B's shape.
defaults: [gpt3-125m]
config: {num_hidden_layers: 48, hidden_size: 7168, ffn_dim: 28672, num_attention_heads: 56}
