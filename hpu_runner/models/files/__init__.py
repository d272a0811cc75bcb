"""A checkpoint's files: finding them, and reading them as data alone."""
