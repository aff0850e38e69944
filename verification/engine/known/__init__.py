"""Known-deviations files: read them, match failures against them, and add to them."""
