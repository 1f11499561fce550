"""What client and daemon share (types, schedules, messages, errors), and the back ends that drive devices."""
