"""The bootstrap: input handling, the tiled engine, and results."""
