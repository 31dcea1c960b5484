"""Whatever trains in order to measure or choose: exposure, audits, searches and federated comparisons."""
