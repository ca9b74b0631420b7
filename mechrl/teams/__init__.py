"""Who in a team earned the value, who works with whom, and what they tell each other."""
