"""Records a user's training step as a list of torch calls, and plays that for several clients or records at once."""
