"""One thin file per verb. Heavy imports are made inside the verbs, so that --help is quick."""
