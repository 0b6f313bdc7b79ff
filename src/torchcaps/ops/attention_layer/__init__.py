"""A whole attention capsule layer: the choice of back end."""
