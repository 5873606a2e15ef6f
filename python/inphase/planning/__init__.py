"""Predicts the memory and the time of a step, from configs alone."""
