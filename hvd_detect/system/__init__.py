"""What any command needs of its machine: the console, files, the cache and TensorFlow's import."""
