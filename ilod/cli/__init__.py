"""The command lines. They import PyTorch only once they need it."""
