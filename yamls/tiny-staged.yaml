# `tiny` in stages: a smaller batch at first, another mixture while the learning rate decays, then twice the length.
extends: tiny

data:
  path: null
  sources:
    packages: {path: python-stdlib/packages, weight: 80}
    modules: {path: python-stdlib/modules, weight: 20}

stages:
  - {name: ramp, duration: 80ba, global_train_batch_size: 8}
  - {name: stable, duration: 160ba, global_train_batch_size: 16}
  - {name: anneal, duration: 100ba, weights: {packages: 40, modules: 60}}
  - {name: long, max_seq_len: 256, global_train_batch_size: 8, rope_theta: 40000}

scheduler: {t_decay: 160ba}
callbacks:
  averaging: {}
