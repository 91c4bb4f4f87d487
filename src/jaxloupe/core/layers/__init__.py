"""The tree of a program's layers, with their parameters. The summary, the pictures and the explorer all read it."""
