"""Per-example gradients, held as the factors that the backward pass already has."""
