"""The mount process, the way to it, and the plain folder beneath it."""
