"""Actions outside the workspace, which no rollback can take back."""

from cowfs.effects.records import Effect, Entry

__all__ = ["Effect", "Entry"]
