"""The mathematics of influence values, intervals and tests."""
