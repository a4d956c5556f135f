"""Turning a config that was dropped on the canvas into a training workflow."""
