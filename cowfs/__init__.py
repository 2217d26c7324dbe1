"""A copy-on-write filesystem for AI agents' workspaces."""
