"""An engine's work as tasks, and the rules for when each may start. None of it does I/O."""
