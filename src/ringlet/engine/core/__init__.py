"""Requests, and the scheduler that batches them."""
