# `tiny` with multi-token prediction: three shared blocks, then one block as the head for each of the next three tokens.
extends: tiny
max_duration: 300ba

model:
  n_layers: 6

objective: {name: multi_token, heads: 3}
callbacks:
  averaging: {}
