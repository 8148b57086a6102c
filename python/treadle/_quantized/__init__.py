"""Quantised weights: their layouts in checkpoints, and layers and models that hold them."""
