"""What is done with a trained model's output."""
