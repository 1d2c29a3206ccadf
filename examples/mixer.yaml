# From the repository's root: dalsegno train examples/mixer.yaml
extends: tiny

model:
  mixers:
    - {target: "examples/mixer.py:GatedConvolution", args: {kernel_size: 4}}
    - attention
