"""How many operations JAX lowers one element of a special function to, as XLA's cost analysis counts them."""

import jax

_SAME = {"acos": 5, "acosh": 11, "asinh": 14, "atanh": 8, "digamma": 76, "lgamma": 57, "logistic": 4, "nextafter": 24}
_BEFORE_0_12 = {
    "asin": 7, "bessel_i0e": 84, "bessel_i1e": 84, "cosh": 5, "erf_inv": 39, "erfc": 63, "exp2": 2,
    "igamma": 189, "polygamma": 279, "sinh": 13, "zeta": 132,
}  # fmt: skip
_SINCE_0_12 = {
    "asin": 5, "bessel_i0e": 134, "bessel_i1e": 139, "cosh": 1, "erf_inv": 62, "erfc": 41, "exp2": 1,
    "igamma": 137, "polygamma": 282, "sinh": 1, "zeta": 133,
    "one_minus_square": 3,
}  # fmt: skip

OPERATIONS_PER_ELEMENT = _SAME | (_BEFORE_0_12 if jax.__version_info__ < (0, 12) else _SINCE_0_12)
