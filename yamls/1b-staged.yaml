# `1b` in stages: a batch ramp, a stable phase, a decay on a mixture with mathematics, then a context of 8,192 tokens.
extends: 1b

data:
  path: null
  made_from: null
  sources:
    web:
      path: data/fineweb-edu-100BT-${max_seq_len}
      made_from: hf://datasets/HuggingFaceFW/fineweb-edu/sample/100BT
      weight: 100
    math:
      path: data/finemath-4plus-${max_seq_len}
      made_from: hf://datasets/HuggingFaceTB/finemath/finemath-4plus
      weight: 0

stages:
  - {name: ramp, duration: 1e9tok, global_train_batch_size: 128}
  - {name: stable, duration: 19e9tok, global_train_batch_size: 512}
  - {name: anneal, duration: 3e9tok, weights: {web: 70, math: 30}}
  - {name: long, max_seq_len: 8192, global_train_batch_size: 128, rope_theta: 500000}

scheduler: {name: wsd, t_warmup: 0.5e9tok, t_decay: 4e9tok}
