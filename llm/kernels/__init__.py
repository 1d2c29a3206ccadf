"""Fast kernels, and the start-up race that checks and times them. Nothing here knows the model."""
