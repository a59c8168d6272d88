"""Average precision, and the results of a protocol."""
