"""Reads users' files into data sets, in memory or streamed from disk."""
