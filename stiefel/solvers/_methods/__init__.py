"""One file a method, and the searches that they share."""
