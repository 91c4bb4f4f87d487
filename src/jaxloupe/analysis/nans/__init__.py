"""Following a NaN back from an output to the operation that made it."""
