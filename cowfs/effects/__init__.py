"""Actions outside the workspace, which no rollback can take back."""
