# A small NFSM language model.
recipe: language_model
model:
  model_type: hf_state_nfsm
  hidden_size: 96
  intermediate_size: 177
  tie_word_embeddings: true
  num_hidden_layers: 3
  num_heads: 32
  num_states: 4
  head_dim: 3
  identity_bias: 0.0
  conv_size: 4
