# `tiny` with eight experts in each block, two for each token, and the same number of active parameters.
extends: tiny

model:
  moe: {num_experts: 8, top_k: 2, hidden_size: 256}

callbacks:
  averaging: {}
