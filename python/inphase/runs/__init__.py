"""What a run's folder holds, and the report on it."""
