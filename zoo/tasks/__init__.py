"""From a user's input to a result."""
