"""The commands of ``python -m jaxboot``."""
