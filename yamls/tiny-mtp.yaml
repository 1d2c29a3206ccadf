# `tiny` with a trunk of three blocks, and three heads for the next three tokens.
extends: tiny
max_duration: 300ba

model:
  n_layers: 6

objective: {name: multi_token, heads: 3}
callbacks:
  averaging: {}
