"""What client and daemon share (types, schedules, messages, errors), and what drives an OpenCL device."""
