# Beside retrofit-story: a DeltaProduct graft, with the same labels and CPU time.
recipe: story
method: delta_product
max_length: 10000
