"""The parts of `treadle bench`. Only the command and its stored results are public."""
