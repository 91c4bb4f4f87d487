"""Stacking, unstacking, grouping, casting and comparing pytrees."""
