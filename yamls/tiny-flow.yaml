# `tiny` as a discrete flow from masks to text.
extends: tiny

model:
  init: {residual: plain}

objective: {name: flow_matching, source: mask, cond_dim: 32, sampling_steps: 64, elbo_levels: 2}
callbacks:
  averaging: {}
  sampling: {interval: 200ba, num_samples: 2}
