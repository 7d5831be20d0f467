"""Dataset formats: finding, reading and writing them. Each reader gives a `Split`."""
