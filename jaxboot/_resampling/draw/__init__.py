"""Step 2: the kernels that turn resamples into replicates, and the plan that picks one."""
