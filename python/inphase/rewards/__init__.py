"""Rewards: finding the function, running it, and what becomes of its failures."""
