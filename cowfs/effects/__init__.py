"""Actions outside the workspace, which no rollback can take back."""

from cowfs.effects.records import Effect, JournalEntry

__all__ = ["Effect", "JournalEntry"]
