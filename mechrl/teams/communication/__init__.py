"""What teammates tell each other, and what that does to the listener."""
