"""CenterNet, which finds objects and their keypoints as the peaks of heatmaps."""
