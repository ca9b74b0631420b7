"""Which parts of an input, and of the past, a decision rests on."""
