"""optax transforms that clip, sum and add noise."""
