# Llama 3 8B.
architecture: llama
config:
  num_hidden_layers: 32
  hidden_size: 4096
  intermediate_size: 14336
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 128256
  max_position_embeddings: 8192
  tie_word_embeddings: false
  rms_norm_eps: 1e-5
  rope_parameters: {rope_type: default, rope_theta: 500000.0}
  bos_token_id: 128000
  eos_token_id: 128001
