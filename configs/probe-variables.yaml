# Feedback against a transformer, at tracking three variables through code.
recipe: probe
task: variables
first_length: 8
length: 16
test_lengths: [8, 16, 32]
tokens_per_step: 768
max_steps: 900
learning_rate: 0.006
models:
  feedback:
    <<: &size {hidden_size: 48, intermediate_size: 96, initializer_range: 0.1}
    model_type: hf_state_feedback
    num_hidden_layers: 2
    num_heads: 4
    block_size: 1
  transformer:
    <<: *size
    model_type: hf_state
    mixers:
      - {type: attention, num_heads: 4}
      - {type: attention, num_heads: 4}
