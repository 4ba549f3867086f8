"""Distillation: a small model learns some footage from what a large one detects in it."""
