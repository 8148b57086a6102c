"""One file for each generated operator, named after it, that defines KERNEL."""
