"""Layers that the suite is measured on. All were written and labelled by a model."""
