"""flax models. Each takes one example or any number of leading batch axes."""
