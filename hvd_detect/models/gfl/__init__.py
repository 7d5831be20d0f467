"""GFL: a one-stage detector without anchors, with or without masks."""
