"""The vocabulary that every other part uses: sizes, detections, the manifest, options, errors, files and the cache."""
