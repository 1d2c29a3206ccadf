# Discrete flow matching at its reference settings: 170M parameters.
max_seq_len: 1024
max_duration: 1e6ba
global_train_batch_size: 512
device_train_microbatch_size: 32

model:
  d_model: 768
  n_layers: 12
  n_heads: 12
  vocab_size: 50257
  activation: gelu_tanh
  norm: layernorm
  ffn_bias: true
  output_bias: true
  dropout: 0.1
  init: {embedding_std: 1.0, output_std: zero, residual: plain}

objective: {name: flow_matching, source: uniform, loss: cross_entropy, elbo_levels: 32}

data:
  path: data/fineweb-edu-2024-10-${max_seq_len}
  made_from: hf://datasets/HuggingFaceFW/fineweb-edu/data/CC-MAIN-2024-10
  prepare: {tokenizer: openai-community/gpt2, val_fraction: 0.0001}

optimizer: {name: adamw, lr: 3e-4, weight_decay: 0.03}
scheduler: {name: cosine, t_warmup: 2500ba, alpha_f: 0.1}
callbacks:
  sampling: {interval: 20000ba, num_samples: 16, judge: openai-community/gpt2-large}

eval_interval: 20000ba
save_interval: 2000ba
