# The MPT of 1.316B parameters in llm-foundry's table of training speed.
max_seq_len: 2048
max_duration: 24e9tok
global_train_batch_size: 512
device_train_microbatch_size: 8

model:
  d_model: 2048
  n_layers: 24
  n_heads: 16
  vocab_size: 50368
  activation: gelu
  norm: layernorm
  positions: learned
  bias: true
  tie_embeddings: true

optimizer: {name: adamw, lr: 2e-4}
