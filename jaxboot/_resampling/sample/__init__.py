"""Step 1: from a call's data and options to the units that are resampled."""
