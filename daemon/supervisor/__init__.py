"""The process that owns the daemon's address. It admits clients, and starts an engine for each. It loads no driver."""
