# `tiny` with spectral (STU) layers and sliding-window attention in alternate blocks.
extends: tiny

model:
  mixers: [spectral, window]
  window_size: 32
  positions: alibi
  spectral: {num_filters: 16}

callbacks:
  averaging: {}
