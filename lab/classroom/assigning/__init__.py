"""Making the copy of a lesson that has no solutions and no hidden checks."""
