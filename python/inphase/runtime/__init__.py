"""What a job needs of its process: messages, signals, time limits, children and the event loop."""
