# One DeltaProduct layer on the group S3, with two Householder steps and with one.
recipe: probe
task: s3
length: 128
test_lengths: [128, 512]
max_steps: 1000
models:
  two-steps: &two-steps
    model_type: hf_state_delta_product
    hidden_size: 64
    num_hidden_layers: 1
    num_heads: 8
    head_dim: 16
    num_householder: 2
    forget_gate: false
    conv_size: 0
  one-step:
    <<: *two-steps
    num_householder: 1
