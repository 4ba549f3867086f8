"""Tracking and `--every` beside their peers."""
