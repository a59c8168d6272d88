"""The version of what ilod stores. Every earlier version opens too.

Since version 2, a model folder has seen.json and no absolute path, and its training.json hashes
whole images and every method's code. Results have "evidence", and their retention has
"taken_over", "added" and "trial".
"""

__all__ = ["FORMAT_VERSION"]

FORMAT_VERSION = 2
