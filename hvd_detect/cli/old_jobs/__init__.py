"""The command lines of the Object Detection API and TF-slim, as requests to our commands."""
