# `tiny` with eight experts in each block, and as many active parameters.
extends: tiny

model:
  moe: {num_experts: 8, top_k: 2, hidden_size: 256}

callbacks:
  averaging: {}
