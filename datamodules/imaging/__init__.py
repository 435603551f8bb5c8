"""What pictures go through under every family: decoding, recipes, and a renderer for each backend."""
