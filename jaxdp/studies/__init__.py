"""Whatever trains in order to measure: scoring a run, shadow models, the defence."""
