"""The supervisor of the checking process, and the glue to pytest."""
