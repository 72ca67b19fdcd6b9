# A GPT-3 with OPT-66B's shape.
defaults: [gpt3-125m]
config: {num_hidden_layers: 64, hidden_size: 9216, ffn_dim: 36864, num_attention_heads: 72}
