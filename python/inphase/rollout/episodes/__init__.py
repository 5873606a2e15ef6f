"""Samples that take more than one plain reply from the run's own sampler."""
