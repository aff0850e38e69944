"""Work out, by its behaviour, what a layer is."""
