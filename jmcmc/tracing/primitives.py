"""JAX's primitives, grouped by which elements of the operands each result reads."""

# Operations that copy elements about, and how many operands they copy from. The rest are indices.
MOVES = {
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "transpose", "tile", "rev"), 1),
    **dict.fromkeys(("slice", "split", "unstack", "gather", "dynamic_slice"), 1),
    **dict.fromkeys(("pad", "dynamic_update_slice"), 2),
    **dict.fromkeys(("concatenate", "stack"), None),
}
ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp"),
    *("pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "floor", "ceil", "round"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc", "erf_inv"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "bessel_i0e", "bessel_i1e"),
    *("lgamma", "digamma", "polygamma", "igamma", "igammac", "regularized_incomplete_beta"),
    *("eq", "ne", "lt", "le", "gt", "ge", "is_finite", "select_n", "and", "or", "xor", "not"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic", "population_count"),
    *("convert_element_type", "copy", "stop_gradient"),
}
REDUCTIONS = {
    *("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "argmax", "argmin"),
    *("reduce_and", "reduce_or", "reduce_xor"),
}
CUMULATIVE = {"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"}
