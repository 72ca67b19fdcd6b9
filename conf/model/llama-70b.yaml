# Llama 3 70B.
defaults: [llama-8b]
config: {num_hidden_layers: 80, hidden_size: 8192, intermediate_size: 28672, num_attention_heads: 64}
