"""One reader for each format of annotations. Each gives a `Split`."""
