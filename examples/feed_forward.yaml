# From the repository's root: dalsegno train examples/feed_forward.yaml
extends: tiny

model:
  feed_forward: {target: "examples/feed_forward.py:GEGLU", args: {expansion: 3}}
