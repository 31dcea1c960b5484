"""Binds a sampler to its noise and its ledger."""
