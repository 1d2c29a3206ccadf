# The demo. It trains in two or three minutes on two CPU cores, on the source of Python's standard library.
max_seq_len: 128
max_duration: 400ba
global_train_batch_size: 16

model:
  d_model: 128
  n_layers: 4
  n_heads: 2
  activation: relu2
  norm: layernorm  # on a CPU, torch has a fused kernel for LayerNorm but not for RMSNorm
  qk_norm: true
  embedding_norm: true
  init: {std: fan_in, embedding_std: 1.0, output_std: zero, residual: zero}

data:
  path: python-stdlib
  prepare: {tokenizer: "train:4096", val_fraction: 0.03}

optimizer:
  name: muon
  lr: 0.02
  momentum: 0.9
  groups: {embedding: {lr: 0.3}, output: {lr: 0.008}}
scheduler: {name: wsd, t_decay: 0.6dur}
callbacks:
  averaging: {recent: {method: polynomial}}  # has a lower loss than the trained weights until the learning rate decays

eval_first: true
eval_interval: 200ba
eval_subset_num_batches: 32
console_log_interval: 50ba
save_interval: 200ba
