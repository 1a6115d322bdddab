"""The caller's side of fake ranks that run side by side and exchange values."""
