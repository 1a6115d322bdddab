"""The job's disk: a view of the user's files in which every change goes to a scratch folder."""
