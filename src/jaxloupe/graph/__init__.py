"""The one graph model that every stage becomes, and its DOT text. Nothing here knows of JAX."""
