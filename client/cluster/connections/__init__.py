"""A client's connections to the supervisors and the engines of its hosts."""
