"""The evaluations and saves that lie in the steps which are skipped."""
