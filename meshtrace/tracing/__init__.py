"""Runs a Plan: starts its ranks in processes of their own, and joins what they report."""
