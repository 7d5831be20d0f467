"""Necks: from a backbone's maps to those that a head reads. Each takes any backbone."""
