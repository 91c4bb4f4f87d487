"""The functions and classes that users call. Each joins several of the rooms below it."""
