"""Scenarios from independent factors, and the language in which their failures are told."""
