run_name: example
seed: 17
max_seq_len: 16
max_duration: 2ba
global_train_batch_size: 4
device_train_microbatch_size: null
device: cpu
precision: auto
compile: auto
compile_cache: null
float8: null
attention_kernel: auto
deterministic: false
eval_interval: 2ba
eval_first: false
eval_subset_num_batches: -1
eval_tasks: {}
console_log_interval: 10ba
save_folder: run
save_interval: 1000ba
save_num_checkpoints_to_keep: 3
save_keep_every: null
save_keep_best: false
autoresume: true
load_path: null
load_weights_only: false
load_average: null
time_limit: null
store_timeout: 10m
step_timeout: 15m
startup_timeout: 1h
model:
  d_model: 8
  n_layers: 2
  n_heads: 2
  n_kv_heads: null
  head_dim: null
  ffn_hidden_size: 8
  vocab_size: 257
  pad_vocab_to: 1
  activation: swiglu
  positions: rope
  rope_theta: 10000.0
  rope_layout: half
  alibi_scale: 1.0
  norm: rmsnorm
  norm_eps: 1.0e-05
  qk_norm: false
  embedding_norm: false
  bias: false
  qkv_bias: null
  ffn_bias: null
  output_bias: false
  tie_embeddings: true
  logit_soft_cap: null
  dropout: 0.0
  attention_dropout: 0.0
  attention_soft_cap: null
  mixers:
  - spectral
  - attention
  window_size: 1024
  spectral:
    num_filters: 3
    form: tensordot
    use_hankel_l: false
  moe:
    num_experts: 2
    top_k: 1
    hidden_size: null
    activation: null
    every: 2
    layers: null
    shared_experts: 0
    scores: softmax
    normalize: null
    jitter: 0.0
    capacity_factor: null
    balance: loss_free
    balance_weight: 0.1
    bias_step: 0.001
    z_loss: 0.0
    backend: auto
  init:
    std: 0.2
    embedding_std: null
    output_std: null
    residual: depth
objective:
  name: next_token
  z_loss: 0.0
data:
  path: shards
  sources: {}
  validation: null
  tokenizer: null
  prepare:
    tokenizer: null
    eos_token: null
    eos: true
    bos: false
    val_fraction: null
    format: null
    encoding: null
    text_field: null
    prompt_field: null
    response_field: null
    text_unit: file
    skip_bad_records: false
    max_record_size: 536870912
    shard_size: 33554432
  made_from: null
  shuffle: true
  num_canonical_nodes: 16
  shuffle_block_size: 65536
  document_masking: false
  random_window: false
  target_mask_left: null
  target_mask_individual: null
  squash_mask_left: false
  cache_limit: null
  num_workers: 1
  prefetch: 16
optimizer:
  clip_norm: 1.0
  groups: {}
  name: muon
  lr: 0.02
  momentum: 0.95
  scale: shape
  adamw_lr: null
  betas:
  - 0.9
  - 0.95
  eps: 0.001
  weight_decay: 0.0
scheduler:
  name: constant
  t_warmup: 0ba
parallelism:
  strategy: fsdp
  shard_degree: null
  tensor_degree: 1
  expert_degree: 1
  recompute: none
  recompute_every: 1
  cpu_offload: false
  reshard_after_forward: true
  prefetch_blocks: 0
  defer_gradient_sync: false
callbacks:
  nan_guard:
    max_skips: 3
    spike_steps: 20
    spike_deviations: 6.0
    spike_window: 128
    max_rollbacks: 3
    extra_batches: 0
  garbage_collection:
    batch_interval: 100
  load_balancing:
    batch_interval: 10
    dead_after: 100
  sampling: null
  averaging:
    slow:
      method: ema
      decay: 0.5
      power: 8.0
      period: 1ba
      start: 0ba
      host_memory: false
      train_loss_interval: null
  stability: null
  profiler: null
  custom: {}
algorithms: {}
loggers:
  wandb: null
  tensorboard: null
