# A small DeltaProduct language model.
recipe: language_model
model:
  model_type: hf_state_delta_product
  hidden_size: 96
  intermediate_size: 228
  tie_word_embeddings: true
  num_hidden_layers: 3
  num_heads: 2
  head_dim: 32
  num_householder: 2
