"""Other projects' interfaces, served by Treadle, each in the module of its name."""
