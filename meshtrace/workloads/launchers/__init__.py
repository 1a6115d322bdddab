"""Launchers. Each is a function that takes a Command, and ends by calling ``hand_over``."""
