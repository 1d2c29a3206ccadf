# `tiny` with eight experts in each block, and as many active parameters.
max_seq_len: 128
max_duration: 400ba
global_train_batch_size: 16

model:
  d_model: 128
  n_layers: 4
  n_heads: 2
  activation: relu2
  norm: layernorm
  qk_norm: true
  embedding_norm: true
  init: {std: fan_in, embedding_std: 1.0, output_std: zero, residual: zero}
  moe: {num_experts: 8, top_k: 2, hidden_size: 256}

data:
  path: python-stdlib
  prepare: {tokenizer: "train:4096", val_fraction: 0.03}

optimizer:
  name: muon
  lr: 0.02
  momentum: 0.9
  groups: {embedding: {lr: 0.3}, output: {lr: 0.008}}
scheduler: {name: wsd, t_decay: 0.6dur}

eval_first: true
eval_interval: 200ba
eval_subset_num_batches: 32
console_log_interval: 50ba
save_interval: 200ba
