"""What files and network streams share: opening them with FFmpeg, and showing their frames as a player would."""
