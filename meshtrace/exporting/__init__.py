"""Compiling, exporting, saving and loading modules that use DTensors."""
