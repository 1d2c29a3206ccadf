"""The `dalsegno` command and its subcommands.

A subcommand imports what it needs only when it runs, so that `--help` and usage errors do not wait for torch.
"""
