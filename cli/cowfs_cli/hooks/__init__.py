"""Putting cowfs into a harness's settings, and taking it out."""
