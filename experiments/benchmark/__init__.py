"""Time the layer side by side with what a user could pick instead."""
