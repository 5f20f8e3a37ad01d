"""What all parts share: arrays, options, compiling, long runs, reports. No statistics."""
