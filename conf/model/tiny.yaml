# A Llama small enough to train on a CPU.
architecture: llama
config:
  vocab_size: 320
  hidden_size: 96
  intermediate_size: 256
  num_hidden_layers: 2
  num_attention_heads: 4
  max_position_embeddings: 4096
  tie_word_embeddings: false
