"""Showing traces and findings to people and to CI systems. Nothing here needs torch."""
