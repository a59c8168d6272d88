"""Many trainings: running a protocol, and knowing what has already been run."""
