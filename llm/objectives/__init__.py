"""Training objectives: next-token and multi-token prediction, flow matching, and the base class for users' own."""
