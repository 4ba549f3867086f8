"""The public verbs and `Detector`, one file for each."""
