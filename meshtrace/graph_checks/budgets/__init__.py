"""Budgets, and the policies that allow or forbid warnings."""
