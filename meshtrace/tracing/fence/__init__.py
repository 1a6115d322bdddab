"""The fence around the user's code: its writes go to a scratch folder, and its connections nowhere.

``kernel`` enforces that for a process and all its children. ``python`` stands in where the system
cannot. Both carry out file operations on an ``Overlay``. Nothing here loads torch.
"""
