"""What people decided about a survey's tracks and frames, and the verified numbers that follow."""
