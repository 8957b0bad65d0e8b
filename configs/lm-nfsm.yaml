# A small NFSM language model.
recipe: language_model
model:
  model_type: hf_state_nfsm
  hidden_size: 96
  intermediate_size: 252
  tie_word_embeddings: true
  num_hidden_layers: 3
  num_heads: 8
  num_states: 6
  head_dim: 12
  conv_size: 4
