"""Readers for what users bring. Knows no model."""
