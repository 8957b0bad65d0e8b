# Teach distilgpt2 who has what, in English stories of any length.
recipe: story
base: distilbert/distilgpt2
window: 32
