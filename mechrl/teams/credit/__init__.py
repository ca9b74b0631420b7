"""Who earned the value, by the critic and by the environment."""
