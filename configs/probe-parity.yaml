# One DeltaProduct layer on parity, with and without negative eigenvalues.
recipe: probe
task: parity
length: 128
test_lengths: [128, 512]
max_steps: 600
learning_rate: 0.02
models:
  negative: &negative
    model_type: hf_state_delta_product
    hidden_size: 64
    num_hidden_layers: 1
    num_heads: 4
    head_dim: 16
    num_householder: 1
    forget_gate: false
    conv_size: 0
  non-negative:
    <<: *negative
    negative_eigenvalues: false
