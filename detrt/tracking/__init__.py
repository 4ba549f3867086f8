"""Follows objects from frame to frame, and chooses the frames that need the detector."""
