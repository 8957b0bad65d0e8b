# The LexFrame paper's tables, at a size that suits a CPU. It trains only the lenses.
recipe: lens_tables
model: HuggingFaceTB/SmolLM2-135M
jacobian_sweeps: 2
test_rows: 32
num_layers: 5
