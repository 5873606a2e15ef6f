"""`inphase serve --tinker`: a training server for clients of the Tinker SDK."""
