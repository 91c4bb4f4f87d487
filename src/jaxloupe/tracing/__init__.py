"""From a call to its stages, and from each stage to text and a `Graph`."""
