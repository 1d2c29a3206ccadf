# The tiny recipe with label smoothing. From the repository's root: dalsegno train examples/objective.yaml
extends: tiny
run_name: tiny-label-smoothing

objective:
  target: examples/objective.py:LabelSmoothing
  args: {smoothing: 0.1}
