"""Ranks, their layouts, and links to other processes."""
