"""The terminal summary, the page and the JUnit file: pure functions of results."""
