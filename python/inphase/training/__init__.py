"""`inphase train`: its checks, its loop, and evaluation."""
