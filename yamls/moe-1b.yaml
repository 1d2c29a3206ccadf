# `1b` with 64 experts in each block, eight for each token: 1.2B active parameters, in the shape of Qwen3-MoE.
# On eight GPUs or more, add parallelism.expert_degree=8.
extends: 1b
device_train_microbatch_size: 4

model:
  ffn_hidden_size: null
  qk_norm: true
  moe: {num_experts: 64, top_k: 8, hidden_size: 1024, z_loss: 1e-3}

save_interval: 30m
