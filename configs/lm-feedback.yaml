# A small Feedback Transformer language model.
recipe: language_model
model:
  model_type: hf_state_feedback
  hidden_size: 96
  intermediate_size: 256
  tie_word_embeddings: true
  num_hidden_layers: 3
  num_heads: 3
  block_size: 32
