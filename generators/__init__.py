"""Compiles NineToothed kernels at build time, into tables that a back end links."""
