"""Reading everything that a store holds, naming what is damaged, and healing it."""
