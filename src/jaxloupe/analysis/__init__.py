"""Questions about a program. Most answer with a `Table`."""
