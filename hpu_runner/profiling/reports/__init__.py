"""Reading a stored profile, and saying what it shows."""
