"""The first weights of a new run: importers that read other models, and one loader for all."""
