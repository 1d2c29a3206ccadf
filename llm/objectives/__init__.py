"""Training objectives: next-token and multi-token prediction, flow matching, and a base class for custom ones."""
