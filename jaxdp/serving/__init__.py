"""Applies finished runs to new rows."""
