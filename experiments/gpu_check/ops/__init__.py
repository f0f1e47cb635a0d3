"""Checks of single ops."""
