"""Federated training, simulated on one machine."""
