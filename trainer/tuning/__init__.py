"""The search for faster settings."""
