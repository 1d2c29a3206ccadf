# Multi-token prediction on the 806M-parameter Llama of its reference run. The tokenizer needs an HF_TOKEN.
max_seq_len: 4096
max_duration: 50000ba
global_train_batch_size: 128
device_train_microbatch_size: 4

model:
  d_model: 1536
  n_layers: 24
  n_heads: 32
  n_kv_heads: 8
  ffn_hidden_size: 5120
  vocab_size: 32000
  rope_theta: 500000
  init: {embedding_std: 1.0, output_std: 0.0255}

objective: {name: multi_token, heads: 4}

data:
  path: data/fineweb-edu-100BT-llama-${max_seq_len}
  made_from: hf://datasets/HuggingFaceFW/fineweb-edu/sample/100BT
  prepare: {tokenizer: meta-llama/Llama-2-7b-hf, val_fraction: 0.0002}

optimizer: {name: adamw, lr: 4e-4}
scheduler: {name: wsd, t_warmup: 200ba, t_decay: 5000ba, shape: sqrt}
parallelism: {strategy: fsdp}

eval_interval: 500ba
save_interval: 15m
