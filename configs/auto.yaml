# For your own photographs, on GPUs. It starts from the COCO-trained D-FINE that suits the data.
# Everything else follows from that model and from the data, and is printed.
train:
  recipe: fine_tune
