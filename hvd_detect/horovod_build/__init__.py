"""Compiles Horovod for the installed TensorFlow and the site's MPI and CUDA."""
