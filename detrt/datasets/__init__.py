"""Labelled images, class names, and samples of frames."""
