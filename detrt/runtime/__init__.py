"""Runs ready files: back ends, sources, pipeline, overlay and outputs."""
