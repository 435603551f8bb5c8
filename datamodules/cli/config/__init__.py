"""From words and files to settings, and from settings to objects."""
