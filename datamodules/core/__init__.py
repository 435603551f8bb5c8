"""Order, loader and cache: all that does not depend on what a sample is."""
