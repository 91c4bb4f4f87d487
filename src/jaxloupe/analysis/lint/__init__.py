"""Mistakes that cost time or memory. Each rule has a file, and yields a `Mistake` of its own class for each finding."""
