# Beside retrofit-story: memory tokens and LoRA, on answers, for the same CPU time.
recipe: story
method: memory
answer_steps: 150
max_length: 256
