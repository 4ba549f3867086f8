"""Where results go: recordings, images, JSON, the terminal and windows."""
