# A 340M DeltaProduct language model on 10B tokens of FineWeb-Edu, for 8 GPUs. Not yet run.
#
#   torchrun --nproc_per_node 8 --no-python hf-state train delta-product-340m --output_dir runs/340m
#
# It has been checked only on the meta device, and its rate is untuned. It has 337,801,024
# parameters, and is meant for GPUs of 80 GB, with the extra `cuda` installed.
#
# Every process streams the whole text and keeps its share. A run that resumes reads and tokenises
# it again up to its step.
recipe: language_model
model:
  model_type: hf_state_delta_product
  hidden_size: 1024
  intermediate_size: 2560
  tie_word_embeddings: true
  num_hidden_layers: 20
  num_heads: 8
  head_dim: 128
  num_householder: 2
text: HuggingFaceFW/fineweb-edu:sample-10BT
stream: true
max_characters: 100000000
vocab_size: 32000
# 256 rows a step.
length: 2048
batch_size: 8
max_steps: 19000
learning_rate: 0.001
training:
  gradient_accumulation_steps: 4
  bf16: true
  adam_beta2: 0.95
  warmup_steps: 1000
  lr_scheduler_type: cosine
  logging_steps: 50
  save_steps: 1000
  dataloader_num_workers: 1
  dataloader_prefetch_factor: 64
