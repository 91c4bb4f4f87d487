"""A JAX program for each operation of a tensor backend, under the names that Burn's `JitBackend` gives them.

Each entry is a function and its arguments. Left out is what has no computation to trace: the backend's name,
seed, synchronisation, and the handles of its fusion client.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FLOATS = np.linspace(0.5, 2.0, 12, dtype=np.float32).reshape(3, 4)
INTS = np.arange(1, 13, dtype=np.int32).reshape(3, 4)
BOOLS = INTS % 3 == 0
ROWS = np.array([2, 0], np.int32)
COLUMNS = np.array([[1, 0], [3, 3], [2, 0]], np.int32)
KEY = jax.ShapeDtypeStruct((), jax.eval_shape(jax.random.key, 0).dtype)


def with_index(find):
    def fun(x):
        index = find(x, axis=1, keepdims=True)
        return jnp.take_along_axis(x, index, 1), index

    return fun


def backward(fun):
    def pullback(*args):
        result, vjp = jax.vjp(fun, *args)
        return vjp(jnp.ones_like(result))

    return pullback


def for_every_dtype(x):
    unary = {
        "empty": jnp.empty_like,
        "shape": lambda x: jnp.array(x.shape),
        "from_data": lambda _: jnp.asarray(x),
        "to_data": jnp.copy,
        "into_data": jnp.copy,
        "device": jax.device_put,
        "to_device": lambda x: jax.device_put(x, jax.memory.Space.Device),
        "reshape": lambda x: x.reshape(2, 6),
        "slice": lambda x: x[1:, :2],
        "swap_dims": lambda x: jnp.swapaxes(x, 0, 1),
        "transpose": jnp.transpose,
        "permute": lambda x: jnp.permute_dims(x[None], (2, 0, 1)),
        "repeat": lambda x: jnp.tile(x, (2, 1)),
        "expand": lambda x: jnp.broadcast_to(x, (2, 3, 4)),
        "flip": lambda x: jnp.flip(x, 1),
        "narrow": lambda x: lax.dynamic_slice_in_dim(x, 1, 2, 1),
        "chunk": lambda x: jnp.split(x, 2, 1),
        "any": jnp.any,
        "any_dim": lambda x: jnp.any(x, 1),
        "all": jnp.all,
        "all_dim": lambda x: jnp.all(x, 1),
    }
    binary = {
        "slice_assign": lambda x, y: x.at[1:, :2].set(y[:2, 2:]),
        "cat": lambda x, y: jnp.concatenate([x, y]),
        "equal": jnp.equal,
        "not_equal": jnp.not_equal,
    }
    return {name: (fun, x) for name, fun in unary.items()} | {name: (fun, x, x) for name, fun in binary.items()}


def for_numbers(x):
    divide = jnp.divide if x.dtype.kind == "f" else jnp.floor_divide
    arithmetic = {"add": jnp.add, "sub": jnp.subtract, "mul": jnp.multiply, "div": divide}
    comparisons = {
        "equal": jnp.equal,
        "not_equal": jnp.not_equal,
        "greater": jnp.greater,
        "greater_equal": jnp.greater_equal,
        "lower": jnp.less,
        "lower_equal": jnp.less_equal,
    }
    reductions = {"sum": jnp.sum, "prod": jnp.prod, "mean": jnp.mean, "max": jnp.max, "min": jnp.min}
    return {
        **for_every_dtype(x),
        **{name: (fun, x, x) for name, fun in (arithmetic | comparisons).items()},
        **{f"{name}_scalar": (fun, x, 2) for name, fun in arithmetic.items()},
        **{f"{name}_elem": (fun, x, 2) for name, fun in comparisons.items()},
        **{name: (fun, x) for name, fun in reductions.items()},
        **{f"{name}_dim": (lambda x, fun=fun: fun(x, 1), x) for name, fun in reductions.items()},
        "max_dim_with_indices": (with_index(jnp.argmax), x),
        "min_dim_with_indices": (with_index(jnp.argmin), x),
        "argmax": (lambda x: jnp.argmax(x, 1), x),
        "argmin": (lambda x: jnp.argmin(x, 1), x),
        "zeros": (jnp.zeros_like, x),
        "ones": (jnp.ones_like, x),
        "full": (jnp.full_like, x, 7),
        "gather": (lambda x, i: jnp.take_along_axis(x, i, 1), x, COLUMNS),
        "scatter": (lambda x, i: x.at[jnp.arange(3)[:, None], i].add(x[:, :2]), x, COLUMNS),
        "select": (lambda x, i: x[i], x, ROWS),
        "select_assign": (lambda x, i: x.at[i].add(x[:2]), x, ROWS),
        "mask_where": (jnp.where, BOOLS, x, x),
        "mask_fill": (jnp.where, BOOLS, 0, x),
        "powf": (jnp.power, x, FLOATS),
        "powf_scalar": (jnp.power, x, 1.5),
        "powi": (jnp.power, x, INTS),
        "powi_scalar": (lambda x: x**3, x),
        "abs": (jnp.abs, x),
        "neg": (jnp.negative, x),
        "sign": (jnp.sign, x),
        "clamp": (lambda x: lax.clamp(x.dtype.type(1), x, x.dtype.type(2)), x),
        "clamp_min": (jnp.maximum, x, 1),
        "clamp_max": (jnp.minimum, x, 1),
        "sort": (jnp.sort, x),
        "argsort": (jnp.argsort, x),
        "sort_with_indices": (lambda x: lax.sort_key_val(x, lax.broadcasted_iota(int, x.shape, 1)), x),
    }


BOOL_OPS = {
    **for_every_dtype(BOOLS),
    "not": (jnp.logical_not, BOOLS),
    "into_int": (lambda x: x.astype(int), BOOLS),
    "into_float": (lambda x: x.astype(float), BOOLS),
    "argwhere": (lambda x: jnp.argwhere(x, size=4), BOOLS),
    "nonzero": (lambda x: jnp.nonzero(x, size=4), BOOLS),
}
INT_OPS = {
    **for_numbers(INTS),
    "into_float": (lambda x: x.astype(float), INTS),
    "random": (lambda key: jax.random.randint(key, (3,), 0, 9), KEY),
    "arange": (lambda: jnp.arange(5),),
    "arange_step": (lambda start: start + 2 * jnp.arange(5), 1),
}
FLOAT_OPS = {
    **for_numbers(FLOATS),
    **{name: (getattr(jnp, name), FLOATS) for name in ("exp", "log", "log1p", "sqrt", "cos", "sin", "tanh")},
    "erf": (lax.erf, FLOATS),
    "recip": (jnp.reciprocal, FLOATS),
    "matmul": (jnp.matmul, FLOATS, FLOATS.T),
    "random": (lambda key: jax.random.normal(key, (3,)), KEY),
    "into_int": (lambda x: x.astype(int), FLOATS),
    "into_full_precision": (lambda x: x.astype(jnp.float32), FLOATS.astype(np.float16)),
    "from_full_precision": (lambda x: x.astype(jnp.float16), FLOATS),
    "detach": (lax.stop_gradient, FLOATS),
    "set_require_grad": (jax.grad(lambda x: (x * lax.stop_gradient(x)).sum()), FLOATS),
    "is_require_grad": (lambda x: jax.jvp(jnp.sin, (x,), (x,)), FLOATS),
}


def window(x):
    return (1, 1) + (2,) * (x.ndim - 2)


def avg_pool(x):
    return lax.reduce_window(x, 0.0, lax.add, window(x), window(x), "VALID") / 2 ** (x.ndim - 2)


def max_pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, window(x), window(x), "VALID")


def max_pool_with_indices(x):
    def larger(a, b):
        return lax.max(a[0], b[0]), lax.select(a[0] >= b[0], a[1], b[1])

    index = jnp.arange(x.size).reshape(x.shape)
    return lax.reduce_window((x, index), (-jnp.inf, 0), larger, window(x), window(x), "VALID")


def max_pool_with_indices_backward(x):
    pooled, index = max_pool_with_indices(x)
    return jnp.zeros(x.size).at[index].add(jnp.ones_like(pooled)).reshape(x.shape)


def adaptive_avg_pool(x):
    """To three cells an axis, which overlap because three does not divide eight."""
    for axis in range(2, x.ndim):
        size = x.shape[axis]
        cells = [lax.slice_in_dim(x, i * size // 3, -(-(i + 1) * size // 3), axis=axis) for i in range(3)]
        x = jnp.stack([cell.mean(axis) for cell in cells], axis)
    return x


def conv(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1,) * (x.ndim - 2), "SAME")


def conv_transpose(x, kernel):
    axes = "HW"[: x.ndim - 2]
    return lax.conv_transpose(x, kernel, (2,) * len(axes), "SAME", None, (f"NC{axes}", f"OI{axes}", f"NC{axes}"))


def spatial(rank):
    x, kernel = np.ones((2, 3) + (8,) * rank, np.float32), np.ones((4, 3) + (3,) * rank, np.float32)
    return {
        f"conv{rank}d": (conv, x, kernel),
        f"conv_transpose{rank}d": (conv_transpose, x, kernel),
        f"avg_pool{rank}d": (avg_pool, x),
        f"max_pool{rank}d": (max_pool, x),
        f"adaptive_avg_pool{rank}d": (adaptive_avg_pool, x),
    }, {
        f"max_pool{rank}d_with_indices": (max_pool_with_indices, x),
        f"max_pool{rank}d_with_indices_backward": (max_pool_with_indices_backward, x),
    }


IMAGE = np.ones((2, 3, 8, 8), np.float32)
DIFFERENTIABLE = {
    **spatial(1)[0],
    **spatial(2)[0],
    **{name: (getattr(jax.nn, name), FLOATS) for name in ("leaky_relu", "relu", "gelu", "sigmoid", "log_sigmoid")},
    "prelu": (lambda x, alpha: jnp.where(x > 0, x, alpha * x), FLOATS, FLOATS[0]),
    "interpolate": (lambda x: jax.image.resize(x, (2, 3, 12, 12), "bilinear"), IMAGE),
    "interpolate_nearest": (lambda x: jax.image.resize(x, (2, 3, 12, 12), "nearest"), IMAGE),
    "interpolate_bicubic": (lambda x: jax.image.resize(x, (2, 3, 12, 12), "bicubic"), IMAGE),
    "embedding": (lambda table: table[ROWS], FLOATS),
    "unfold4d": (lambda x: lax.conv_general_dilated_patches(x, (3, 3), (1, 1), "VALID"), IMAGE),
}

CATALOGUE = {
    **{f"bool_{name}": entry for name, entry in BOOL_OPS.items()},
    **{f"int_{name}": entry for name, entry in INT_OPS.items()},
    **{f"float_{name}": entry for name, entry in FLOAT_OPS.items()},
    **DIFFERENTIABLE,
    **{f"{name}_backward": (backward(fun), *args) for name, (fun, *args) in DIFFERENTIABLE.items()},
    **spatial(1)[1],
    **spatial(2)[1],
}
