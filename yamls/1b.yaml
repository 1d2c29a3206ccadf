# A Llama of 1.2B parameters.
max_seq_len: 2048
max_duration: 24e9tok
global_train_batch_size: 512
device_train_microbatch_size: 8

model:
  d_model: 2048
  n_layers: 16
  n_heads: 16
  n_kv_heads: 4
  ffn_hidden_size: 8192
  vocab_size: 50257

data:
  path: data/fineweb-edu-100BT-${max_seq_len}
  made_from: hf://datasets/HuggingFaceFW/fineweb-edu/sample/100BT
  prepare: {tokenizer: openai-community/gpt2, val_fraction: 0.0002}

optimizer: {name: muon, scale: adamw, lr: 4e-4, weight_decay: 0.1}
scheduler: {name: cosine, t_warmup: 0.03dur, alpha_f: 0.1}
parallelism: {strategy: fsdp}

eval_interval: 500ba
save_interval: 15m
