"""Equations, FLOPs and bytes."""
