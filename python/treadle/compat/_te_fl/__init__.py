"""The operators of `treadle.compat.te_fl`, by family."""
