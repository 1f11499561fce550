"""Data on its way from one host's engine to another's."""
