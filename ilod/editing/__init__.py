"""Removing, merging and renaming a trained detector's classes, with no data and no training."""
