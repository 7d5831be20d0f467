"""Exports a model as a file for an application, checks that file, and opens it again."""
