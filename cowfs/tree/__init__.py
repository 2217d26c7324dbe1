"""The file tree of one branch. It works, and is tested, without a mount."""
