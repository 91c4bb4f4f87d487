"""Why a jitted function was traced again."""
