"""Training: one iteration, the trainer around it, and runs of whole protocols."""
