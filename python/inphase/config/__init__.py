"""Options: their declarations, their rules, and recipes."""
