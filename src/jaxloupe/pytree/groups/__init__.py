"""Stores a mixed list as one stack for each kind, with tied parameters, ragged members and reductions."""
