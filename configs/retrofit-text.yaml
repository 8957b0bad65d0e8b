# SmolLM2-135M with a window and a delta-rule mixer, on your text: grafts, then LoRA.
recipe: retrofit
base: HuggingFaceTB/SmolLM2-135M
window: 128
grafts:
  - type: mix
    mixer: {type: delta_product, num_heads: 4, head_dim: 32, num_householder: 1}
    layers: [22, 26]
    width: 128
# A few minutes on one CPU core. With a GPU, raise the steps and the batches a hundredfold.
stages:
  - {steps: 30, batch_size: 2, length: 129, learning_rate: 0.02}
  - {steps: 36, batch_size: 1, length: 385, learning_rate: 0.001,
     lora_rank: 16, segment_length: 128, horizon: 2}
training: {warmup_steps: 2, save_steps: 10, logging_steps: 6}
eval_rows: 8
eval_length: 513
