"""Comparisons with other libraries. Run ``python -m benchmarks`` in a clone."""
