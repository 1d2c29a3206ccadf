# A Llama of 7.4B parameters with QK-norm, as in Qwen3. It is sharded within each node and replicated across them.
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
  vocab_size: 50257
  qk_norm: true
  rope_theta: 500000

data:
  path: data/fineweb-edu-350BT-${max_seq_len}
  made_from: hf://datasets/HuggingFaceFW/fineweb-edu/sample/350BT
  prepare: {tokenizer: openai-community/gpt2, val_fraction: 0.0001}

optimizer: {name: muon, scale: adamw, lr: 3e-4, weight_decay: 0.1}
scheduler: {name: cosine, t_warmup: 0.03dur, alpha_f: 0.1}
parallelism: {strategy: hybrid}

eval_interval: 500ba
save_interval: 30m
