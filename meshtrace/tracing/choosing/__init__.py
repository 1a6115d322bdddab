"""Which ranks are traced: the chooser, and the observers that give it hints."""
