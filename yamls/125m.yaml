# GPT-2's size with grouped-query attention and RoPE: 113M parameters.
max_seq_len: 1024
max_duration: 2.3e9tok
global_train_batch_size: 512
device_train_microbatch_size: 16

model:
  d_model: 768
  n_layers: 12
  n_heads: 16
  n_kv_heads: 4
  vocab_size: 50257
  activation: gelu
  norm: layernorm
  rope_layout: interleaved
  bias: true
  qkv_bias: false
  tie_embeddings: true
  init: {residual: plain}

data:
  path: data/fineweb-edu-10BT-${max_seq_len}
  made_from: hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT
  prepare: {tokenizer: openai-community/gpt2, val_fraction: 0.001}

optimizer: {name: muon, scale: adamw, lr: 6e-4, weight_decay: 0.1}
scheduler: {name: cosine, t_warmup: 0.1dur, alpha_f: 0.1}

eval_interval: 250ba
save_interval: 15m
