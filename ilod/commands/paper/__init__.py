"""`ilod paper`: the tables and figures of the Faster ILOD paper."""
