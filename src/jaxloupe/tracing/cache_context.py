"""A part of the key of each of JAX's caches, which keeps our work and the user's apart.

Under a value of ours, a jitted function that has already run is entered again, and the tags and marks that we
leave on equations are never served to the user.
"""

import jax

cache_context = jax.make_user_context(None)
