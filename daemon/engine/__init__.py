"""The process that serves one client. It runs that client's tasks on the devices."""
