# GPT-3 Small, on OPT's architecture, whose Q, K and V weights are separate.
architecture: opt
config:
  num_hidden_layers: 12
  hidden_size: 768
  ffn_dim: 3072
  num_attention_heads: 12
  vocab_size: 50304  # GPT-2's 50,257, rounded up to a multiple of 128 for the tensor cores
  max_position_embeddings: 2048
  activation_function: gelu
  dropout: 0.0
  pad_token_id: null  # a padding token's embedding is never trained
  bos_token_id: 50256
  eos_token_id: 50256
