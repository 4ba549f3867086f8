"""Where frames come from: images, video files, and live sources with their capture processes."""
