"""All that differs between torch versions, and the means to patch torch and undo it."""
