# The tiny recipe with Lion. From the repository's root: dalsegno train examples/optimizer.yaml
extends: tiny
run_name: tiny-lion

optimizer:  # A section with a `target` inherits none of the recipe's Muon settings.
  target: examples/optimizer.py:Lion
  args: {betas: [0.9, 0.95]}
  lr: 1e-3
  weight_decay: 0.1
  groups: {embedding: {lr: 0.02}}
