# Flash STU at its reference settings: 2.7B parameters.
max_seq_len: 8192
max_duration: 19073ba
global_train_batch_size: 64
device_train_microbatch_size: 1

model:
  d_model: 1536
  n_layers: 26
  n_heads: 8
  ffn_hidden_size: 18432
  vocab_size: 200064
  tie_embeddings: true
  norm_eps: 1e-6
  mixers: [spectral, window]
  window_size: 1024
  positions: alibi
  alibi_scale: 0.25
  attention_soft_cap: 50
  init: {std: fan_in, residual: total_depth}

data:
  path: data/fineweb-edu-10BT-o200k-${max_seq_len}
  made_from: hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT
  prepare: {tokenizer: o200k_base, val_fraction: 0.001}

optimizer: {name: adamw, lr: 3e-4, betas: [0.9, 0.999], weight_decay: 0.01}
scheduler: {name: linear, t_warmup: 0.1dur, alpha_f: 0.1}
parallelism: {strategy: fsdp}

eval_interval: 25ba
eval_subset_num_batches: 20
save_interval: 30m
