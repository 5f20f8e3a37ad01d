"""The benchmark that ships with the package."""
