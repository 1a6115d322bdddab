"""The faults of stock torch that meshtrace knows, and a probe for each."""
