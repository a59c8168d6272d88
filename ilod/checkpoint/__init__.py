"""Weights and model folders: reading them safely, and finding a model by what a user names."""
