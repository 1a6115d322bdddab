"""From a launch command to a Launch.

The command really runs, behind the fence. Each Python in it is a *scout*: a fork of ours, which
stops where it turns out to be a rank, and tells the *dispatcher* how it was started.
"""
