"""Engines that are checked against their model, with safer settings if they fail."""
