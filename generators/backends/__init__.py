"""One file for each compiler, with a class Compiler that follows spec.Compiler."""
