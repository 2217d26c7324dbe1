"""Checkpoints: naming them, comparing them and returning to them."""
