# BlockRecurrent against sliding-window attention, at recall from beyond the window.
recipe: probe
task: recall
first_length: 8
length: 48
test_lengths: [8, 48, 96]
tokens_per_step: 768
max_steps: 1000
learning_rate: 0.01
models:
  block-recurrent:
    <<: &size {hidden_size: 32, initializer_range: 0.1}
    model_type: hf_state_block_recurrent
    num_hidden_layers: 1
    num_heads: 2
    block_size: 8
    num_slots: 4
  sliding-window:
    <<: *size
    model_type: hf_state
    intermediate_size: 98
    mixers:
      - {type: attention, num_heads: 2, head_dim: 64, window: 8}
