"""The `cowfs` command."""
