"""Memory and time, from the tapes of a trace's ranks and a description of the hardware."""
