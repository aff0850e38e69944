"""Build a layer, call it, and reach its state."""
