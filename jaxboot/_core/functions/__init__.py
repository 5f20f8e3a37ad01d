"""The adapter for users' functions: whether they are traced or run on the host, and their cost."""
