# `tiny` trained by discrete flow matching, which turns mask tokens into text.
extends: tiny

model:
  init: {residual: plain}

objective: {name: flow_matching, source: mask, cond_dim: 32, sampling_steps: 64, elbo_levels: 2}
callbacks:
  averaging: {}
  sampling: {interval: 200ba, num_samples: 2}
