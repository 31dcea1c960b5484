"""Who a federated run trusts.

Each protection says what clients send, what the server adds, and what that guarantees.
"""
