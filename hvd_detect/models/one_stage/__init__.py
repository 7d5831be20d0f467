"""What RetinaNet and SSD share: each anchor gets a class and a box, in one pass."""
