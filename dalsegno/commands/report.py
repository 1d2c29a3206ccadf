"""The report command."""

COMMANDS: list = []
