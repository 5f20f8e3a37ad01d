"""The bootstrap of rows that arrive in chunks, or that lie on several devices."""
