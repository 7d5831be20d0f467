"""An image classifier."""
