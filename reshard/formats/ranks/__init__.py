"""One file a rank."""
