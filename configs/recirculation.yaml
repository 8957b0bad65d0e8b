# Search Recirculation's layers and alpha for a pretrained model, on your --text.
recipe: recirculation
model: distilbert/distilgpt2
