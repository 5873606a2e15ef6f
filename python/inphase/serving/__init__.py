"""`inphase serve`, and the protocols that it shares with a run's own sampler."""
