"""Plan the checks, execute them, and judge what failed."""
