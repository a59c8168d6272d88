"""The analyses of the Faster ILOD paper, and its experiments beside their published figures."""
