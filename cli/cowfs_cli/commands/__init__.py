"""One module per command. Each defines a `click` command under its own name."""
