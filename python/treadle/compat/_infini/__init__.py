"""What runs the functions of `treadle.compat.infini_ops`."""
