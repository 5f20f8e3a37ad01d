"""Where and how code runs: the mode, the hardware, the cache of programs, and loops over tiles."""
