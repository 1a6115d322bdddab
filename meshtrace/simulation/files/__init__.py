"""A scratch area that takes a job's writes, so that the user's files stay as they are."""
