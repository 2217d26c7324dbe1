"""Content and durability: chunks, packs, the index and the catalogue. Knows nothing of FUSE."""
