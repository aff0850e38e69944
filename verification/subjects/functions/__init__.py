"""Bare functions as subjects: read how to call one, and keep its state for it."""
