"""Warnings about collectives that are waste, and about meshes and compiles that surprise."""
