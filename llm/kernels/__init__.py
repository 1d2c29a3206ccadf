"""Fast kernels, and the start-up race that checks and times them."""
