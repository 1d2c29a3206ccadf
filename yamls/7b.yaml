# A Llama of 7.4B parameters with QK-norm, as in Qwen3. It is sharded within each node and replicated across them.
extends: 1b
max_seq_len: 4096
max_duration: 148e9tok
global_train_batch_size: 1024
device_train_microbatch_size: auto

model:
  d_model: 4096
  n_layers: 32
  n_heads: 32
  n_kv_heads: 8
  ffn_hidden_size: 14336
  qk_norm: true
  rope_theta: 500000

data:
  path: data/fineweb-edu-350BT-${max_seq_len}
  made_from: hf://datasets/HuggingFaceFW/fineweb-edu/sample/350BT
  prepare: {val_fraction: 0.0001}

optimizer: {lr: 3e-4}
parallelism: {strategy: hybrid}

save_interval: 30m
