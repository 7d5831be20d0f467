# CenterNet with keypoints, whose names, edges and mirror images come from the data.
base: centernet_r18_small
model:
  type: keypoint_centernet
