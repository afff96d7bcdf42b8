"""The bits of these operators' `flags`, which torch-ext/binding/groupnorm.cpp reads too."""

STEPWISE = 1
SILU = 2
CLAMPS = 4  # It divides by max(‖x‖, eps), and multiplies by the root of the width.
# They are rounded to the input's dtype: ‖x‖, or a group's mean and its reciprocal deviation.
ROUNDS_STATISTICS = 8

ACTIVATIONS = {None: 0, "silu": SILU}
EPS_PLACES = {"mean_square": 0, "length": CLAMPS}
ROUNDINGS = {"once": 0, "stepwise": STEPWISE, "narrow": STEPWISE | ROUNDS_STATISTICS}
