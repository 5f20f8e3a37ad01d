"""Warm-up: its schedule, the search for modes, and the mixture that is fitted to them."""
