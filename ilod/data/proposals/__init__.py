"""Precomputed region proposals, for detectors that have no RPN."""
