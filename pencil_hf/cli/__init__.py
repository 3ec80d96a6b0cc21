"""The `pencil` command."""
