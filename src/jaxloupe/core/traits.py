"""What sort of thing each operation is, under its name in a Jaxpr and its name in HLO."""

from __future__ import annotations


def _ops(jaxpr: str = "", hlo: str = "") -> frozenset[str]:
    return frozenset(f"{jaxpr} {hlo}".split())


# Operations that have bodies.
LOOPS = _ops("scan while", "while")
BRANCHES = _ops("cond", "conditional")
CONTROL_FLOW = LOOPS | BRANCHES
TRIMMED = CONTROL_FLOW | _ops("shard_map")
"""Lowering drops each of their results that nothing reads, with the work that is only for it."""
BOUNDARIES = _ops("closed_call core_call eval_jaxpr jit")
"""Calls that change nothing about what is computed."""
REMATS = _ops("checkpoint remat2")
CUSTOM_DERIVATIVES = _ops("custom_jvp_call custom_vjp_call")
PLAIN_CALLS = BOUNDARIES | REMATS | CUSTOM_DERIVATIVES | _ops("call", "call fusion")
"""They run their one body once, on their operands, and return its results."""
PASS_OPERANDS_IN_ORDER = PLAIN_CALLS | _ops("composite custom_vmap_call scan shard_map xla_metadata_call")
"""Their operands are their body's inputs. Another operation may have as many of each by chance."""
RUN_KERNELS = CONTROL_FLOW - {"scan"} | _ops(hlo="async-start call")
"""In a compiled program, what is inside them is launched kernel by kernel."""

# Arithmetic.
ONE_STEP_EACH = _ops(
    """abs add add_any and atan atan2 bitcast_convert_type cbrt ceil clamp clz complex conj cos div eq eq_to erf exp
    expm1 floor ge gt imag is_finite le le_to log log1p log2 lt lt_to max min mul mulhi ne neg not or population_count
    pow real reduce_precision rem round rsqrt select_if_vmap shift_left shift_right_arithmetic shift_right_logical sign
    sin sqrt square sub tan tanh xor"""
)
"""They take one FLOP for each element of the result."""
ELEMENTWISE = ONE_STEP_EACH - {"bitcast_convert_type", "select_if_vmap"} | _ops(
    """acos acosh acospi asin asinh asinpi atan2pi atanh atanpi bessel_i0e bessel_i1e convert_element_type copy cosh
    cospi digamma erf_inv erfc exp2 exp2m1 fma fmuladd igamma igamma_grad_a igammac integer_pow lgamma log2p1 logistic
    nextafter one_minus_square polygamma polynomial regularized_incomplete_beta select_n sinh sinpi stop_gradient tanpi
    zeta""",
    """compare convert cosine divide exponential exponential-minus-one log-plus-one maximum minimum multiply negate
    power reduce-precision remainder select sine subtract""",
)
"""An element of the result depends on the operands' elements at its own index alone."""
FINITE_DERIVATIVE = _ops(
    """abs add add_any broadcast_in_dim clamp convert_element_type copy cos eq erf exp exp2 expm1 ge gt le logistic lt
    max min mul ne neg polynomial pvary select_n sign sin square sub tanh"""
)
"""Where their operands and results are finite, so are their derivatives."""
COMMUTATIVE = _ops("add add_any after_all and eq max min mul ne or xor", "after-all maximum minimum multiply")
"""They are commutative."""
COMMONPLACE = COMMUTATIVE | _ops("neg sub", "negate subtract")
"""They are so common that they say little of what a function does."""
PRODUCTS = _ops("conv_general_dilated dot_general ragged_dot_general", "convolution dot ragged-dot scaled-dot")
FACTORIZATIONS = _ops(
    """cholesky cholesky_update custom_linear_solve eig eigh geqrf householder_product lu qr schur svd triangular_solve
    tridiagonal_solve"""
)
HEAVY = PRODUCTS | _ops("cholesky eig eigh fft lu qr sort svd triangular_solve", "custom-call triangular-solve")
REDUCTION_PREFIXES = ("reduce", "argm", "cum", "psum", "pmax", "pmin", "ppermute", "all_", "all-", "collective")
ALONG_AXES = {
    **dict.fromkeys(_ops("argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum"), "axes"),
    **dict.fromkeys(_ops("cumlogsumexp cummax cummin cumprod cumsum split unstack"), "axis"),
    **dict.fromkeys(_ops("concatenate sort"), "dimension"),
    "rev": "dimensions",
}
"""They treat all other axes independently. The value is the parameter that has the axes."""

# Moving data.
RESHAPES = _ops("broadcast_in_dim expand_dims reshape squeeze transpose")
REARRANGING = RESHAPES | _ops(
    "convert_element_type copy iota pvary slice stop_gradient", "bitcast broadcast convert get-tuple-element tuple"
)
MARKERS = _ops("name pvary reshard sharding_constraint")
"""Their result has the values of their operand."""
ONLY_NUMBERS = ELEMENTWISE | PRODUCTS | RESHAPES | set(ALONG_AXES)
"""Their parameters hold no body and no code. Most equations are of these, so searches skip them."""
PROBE = "jaxloupe_probe"
"""Our own primitive, which is only in the traces of `probe` and `compare`."""
RESHARDS = _ops("device_put reshard sharding_constraint")
SLICES = _ops(hlo="dynamic-slice gather slice")
UPDATES_IN_PLACE = _ops(hlo="dynamic-update-slice scatter")
VIEWS = _ops(hlo="add-dependency bitcast domain opt-barrier while")
"""Their result lies in their first operand's memory."""
WAITS = _ops(
    hlo="""all-gather-done all-reduce-done async-done async-update collective-permute-done copy-done recv-done
    send-done"""
)
"""They wait for work that another instruction started, and that is counted there."""
BOOKKEEPING = WAITS | _ops(hlo="add-dependency after-all bitcast domain get-tuple-element opt-barrier tuple")
"""They launch nothing."""

# Random numbers.
DRAWS = _ops("random_bits random_gamma random_poisson raw_bits")
"""They make random numbers from the keys in their first operand."""

# Leaving the device.
BETWEEN_PAIRS = _ops(hlo="collective-permute recv send")
COLLECTIVES = BETWEEN_PAIRS | _ops(
    hlo="all-gather all-reduce all-to-all collective-broadcast collective-reduce ragged-all-to-all reduce-scatter"
)
CALLBACKS = _ops("buffer_callback debug_callback debug_print io_callback pure_callback")
