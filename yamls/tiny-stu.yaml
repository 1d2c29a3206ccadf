# `tiny` with spectral layers in turn with sliding-window attention.
extends: tiny

model:
  mixers: [spectral, window]
  window_size: 32
  positions: alibi
  spectral: {num_filters: 16}

callbacks:
  averaging: {}
