"""Sampling on servers apart from the trainer, any of which may fail."""
