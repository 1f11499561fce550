"""The one IR, from tensor graph to rendered kernel."""
