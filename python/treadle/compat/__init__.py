"""Other projects' interfaces, served by Treadle's operators: `infini_ops`, `te_fl` and `sgl`."""
