# 1,498,482,688 parameters.
architecture: llama
config:
  vocab_size: 128256
  hidden_size: 2048
  intermediate_size: 8192
  num_hidden_layers: 16
  num_attention_heads: 32
  num_key_value_heads: 8
  max_position_embeddings: 8192
  tie_word_embeddings: false
