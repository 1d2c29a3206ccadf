run_name: example
seed: 17
max_seq_len: 16
max_duration: 9ba
global_train_batch_size: 4
device_train_microbatch_size: null
stages:
- name: main
  duration: 5ba
  weights:
    web: 1.0
    code: 0.0
  global_train_batch_size: null
  max_seq_len: null
  rope_theta: null
  rope_scaling: null
- name: anneal
  duration: null
  weights:
    web: 1.0
    code: 3.0
  global_train_batch_size: 2
  max_seq_len: 32
  rope_theta: null
  rope_scaling: null
device: cpu
precision: auto
compile: auto
compile_cache: null
float8: null
attention_kernel: auto
loss_kernel: auto
deterministic: false
eval_interval: 1000ba
eval_first: false
eval_subset_num_batches: -1
eval_tasks: {}
console_log_interval: 10ba
save_folder: run
save_interval: 2ba
save_num_checkpoints_to_keep: 1
save_keep_every: null
save_keep_best: false
autoresume: true
load_path: null
load_weights_only: false
load_average: null
time_limit: null
spot_notice: null
spot_notice_url: null
store_timeout: 10m
step_timeout: 15m
startup_timeout: 1h
model:
  d_model: 8
  n_layers: 1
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
  rope_fraction: 1.0
  rope_scaling: null
  alibi_scale: 1.0
  norm: rmsnorm
  norm_eps: 1.0e-05
  qk_norm: false
  embedding_norm: false
  bias: false
  qkv_bias: null
  ffn_bias: null
  output_bias: false
  tie_embeddings: false
  logit_soft_cap: null
  dropout: 0.0
  attention_dropout: 0.0
  attention_soft_cap: null
  mixers:
  - attention
  feed_forward: dense
  window_size: 1024
  spectral:
    num_filters: 24
    form: tensordot
    use_hankel_l: false
  moe: null
  init:
    std: 0.2
    embedding_std: null
    output_std: null
    residual: depth
objective:
  name: next_token
  z_loss: 0.0
data:
  path: null
  sources:
    web:
      path: ../version-1/shards
      weight: null
      prepare: null
      made_from: null
    code:
      path: ../version-1/shards
      weight: null
      prepare: null
      made_from: null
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
    messages_field: null
    chat_template: null
    pack: false
    text_unit: file
    token_dtype: null
    pad_id: null
    splits: true
    subset: null
    input_rules: 2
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
  name: sgd
  lr: 0.3
  momentum: 0.5
  weight_decay: 0.0
scheduler:
  name: linear
  t_warmup: 2ba
  alpha_f: 0.1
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
    max_skips: 1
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
  averaging: {}
  stability: null
  profiler: null
  custom: {}
algorithms: {}
loggers:
  wandb: null
  tensorboard: null
