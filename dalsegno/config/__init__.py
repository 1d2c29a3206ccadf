"""A run's config: its top-level class, and reading it from YAML. Nothing here imports torch."""
