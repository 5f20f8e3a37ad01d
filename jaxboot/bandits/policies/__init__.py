"""The policies, and the state in which they add up their rewards."""
