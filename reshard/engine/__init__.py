"""The one planner and the one executor."""
