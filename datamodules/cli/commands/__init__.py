"""The commands that look at data without training on it."""
