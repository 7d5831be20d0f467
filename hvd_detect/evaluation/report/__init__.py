"""The page that `evaluate --report` writes, with its plots and pictures."""
