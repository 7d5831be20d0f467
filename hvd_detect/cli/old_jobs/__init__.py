"""Turns the command lines of the Object Detection API and TF-slim into those of our commands."""
