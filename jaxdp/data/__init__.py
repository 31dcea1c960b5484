"""Data sets, read whole into memory."""
