"""Mistakes that cost time or memory. Each rule has a file, and yields a line and a message for each finding."""
