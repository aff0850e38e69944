"""Audit a whole model: which of its BatchNorm layers fails in eval, why, and the repair."""
