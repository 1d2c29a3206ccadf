"""The subcommands. Each imports what it needs when it runs, so that help and mistakes come at once."""
