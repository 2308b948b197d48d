"""The one loop that turns requests into tokens."""
