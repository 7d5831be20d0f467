"""What the formats share in finding data: listing a tree, pairing labels, and naming splits."""
