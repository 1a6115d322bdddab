"""The other ways that a rank could go, if the values that it reads were not the stand-ins."""
