"""The far ends of the processes that ``tracing.processes`` starts."""
