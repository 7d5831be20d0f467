"""Ranks, devices and collectives: the only importer of Horovod and mpi4py."""
