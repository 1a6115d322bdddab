"""Following a number through the running script, to find the tests that it decides.

The script gets a plain number. Beside it, each statement that uses that number is worked out again
for many others at once. They are the numbers of all ranks, which is how the code here speaks of
them, or else the values that a loss could have.
"""
