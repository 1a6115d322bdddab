"""The parts of the observer that writes a rank's tape, from which estimates are made."""
