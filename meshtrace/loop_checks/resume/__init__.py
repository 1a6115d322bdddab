"""``wrong-resume``: a job that is started on its checkpoint is not the job that was saved.

No weight has values here. So each saved tensor carries a tag, which says what it was a copy of,
and each weight of the restarted job is traced back to the tags that went into it.
"""
