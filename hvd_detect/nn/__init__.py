"""The parts that every model is made of: variables, layers, norms and the forward context."""
