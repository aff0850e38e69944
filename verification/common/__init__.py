"""Plumbing that knows nothing of BatchNorm."""
