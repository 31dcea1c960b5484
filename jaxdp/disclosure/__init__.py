"""Gradient uniqueness (GNQ): how much a step gives away about each example."""
