"""Playing agents in environments: recording, storage, evaluation and concept labels."""
