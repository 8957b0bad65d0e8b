# A transformer language model: the baseline, of the same size as the other lm-* configs.
recipe: language_model
model:
  model_type: hf_state
  hidden_size: 96
  intermediate_size: 256
  tie_word_embeddings: true
  mixers:
    - {type: attention, num_heads: 3}
    - {type: attention, num_heads: 3}
    - {type: attention, num_heads: 3}
