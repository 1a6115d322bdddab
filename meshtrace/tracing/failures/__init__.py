"""Ranks that give no result: how they fail, what to advise, and the finding."""
