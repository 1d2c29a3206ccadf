# A trunk of three blocks, and three heads for the next three tokens.
max_seq_len: 128
max_duration: 400ba
global_train_batch_size: 16

model:
  d_model: 128
  n_layers: 6
  n_heads: 4
  activation: relu2
  qk_norm: true
  init: {std: fan_in, embedding_std: 1.0, residual: zero}

objective: {name: multi_token, heads: 3}

data:
  path: python-stdlib
  prepare: {tokenizer: "train:4096", val_fraction: 0.03}

optimizer: {name: adamw, lr: 4e-3}
scheduler: {name: wsd, t_warmup: 0.03dur, t_decay: 0.5dur}

eval_first: true
eval_interval: 200ba
eval_subset_num_batches: 32
console_log_interval: 50ba
save_interval: 200ba
