"""Weight formats, and their layout in panels."""
