"""The search for modes: scattered starts, probes, scans of rugged lines, and mirror images."""
