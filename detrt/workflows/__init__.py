"""What spans the parts: export and check, build and check, the cache, the detector."""
