# 64 experts in each block, eight for each token: 1.2B active parameters, in the shape of Qwen3-MoE.
max_seq_len: 2048
max_duration: 24e9tok
global_train_batch_size: 512
device_train_microbatch_size: 4

model:
  d_model: 2048
  n_layers: 16
  n_heads: 16
  n_kv_heads: 4
  vocab_size: 50257
  qk_norm: true
  moe: {num_experts: 64, top_k: 8, hidden_size: 1024, z_loss: 1e-3}

data:
  path: data/fineweb-edu-100BT-${max_seq_len}
  made_from: hf://datasets/HuggingFaceFW/fineweb-edu/sample/100BT
  prepare: {tokenizer: openai-community/gpt2, val_fraction: 0.0002}

optimizer: {name: muon, scale: adamw, lr: 4e-4, weight_decay: 0.1}
scheduler: {name: cosine, t_warmup: 0.03dur, alpha_f: 0.1}
parallelism: {strategy: fsdp}  # on eight GPUs or more, add expert_degree: 8

eval_interval: 500ba
save_interval: 30m
