"""What is sampled: a density or a NumPyro model, and the space of its parameters."""
