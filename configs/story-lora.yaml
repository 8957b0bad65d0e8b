# Beside retrofit-story: LoRA alone, on answers, for the same CPU time.
recipe: story
method: lora
answer_steps: 220
max_length: 1000
