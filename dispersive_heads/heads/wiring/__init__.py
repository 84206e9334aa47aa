"""What feeds what: path patches, and the edges of a circuit."""
