"""The protocol between clients, supervisors and engines. docs/protocol.md describes it."""
