"""Social bias: tasks, their measurement, and the circuits behind it."""
