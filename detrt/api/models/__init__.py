"""From what a user calls a model to something that runs: its export, its engine and its back end."""
