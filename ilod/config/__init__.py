"""Config keys and their defaults, and reading configs from files and command lines."""
