"""What doctor measures, and the pure rules that judge it."""
