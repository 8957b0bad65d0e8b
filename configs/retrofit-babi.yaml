# distilgpt2 with an NFSM answers bAbI's task 1 or 2 across a million tokens of prose.
recipe: babi
base: distilbert/distilgpt2
window: 16
