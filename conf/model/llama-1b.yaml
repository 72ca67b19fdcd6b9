# Llama 3.2 1B's shape with an untied head, which makes it 1.5B.
defaults: [llama-8b]
config: {num_hidden_layers: 16, hidden_size: 2048, intermediate_size: 8192, num_attention_heads: 32}
