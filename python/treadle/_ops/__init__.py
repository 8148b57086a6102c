"""The public functions. Each allocates its results and calls one operator."""
