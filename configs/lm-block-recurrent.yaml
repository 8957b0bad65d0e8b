# A small Block-Recurrent language model.
recipe: language_model
model:
  model_type: hf_state_block_recurrent
  hidden_size: 96
  intermediate_size: 124
  tie_word_embeddings: true
  num_hidden_layers: 3
  num_heads: 2
  head_dim: 24
  block_size: 32
  num_slots: 8
