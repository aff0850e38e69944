"""Load, build, drive and fingerprint a layer."""
