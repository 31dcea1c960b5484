"""One step, one loop, and the run that `jaxdp train` makes of them."""
