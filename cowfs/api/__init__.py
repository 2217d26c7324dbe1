"""The parts of `Workspace`, one topic each."""
