"""Reads users' text, JSON, XML, CSV and record files, with errors that name the place."""
