# From the repository's root: docker build -f launch/Dockerfile -t hvd_detect .
# The base needs apt, Python 3.11 or later and, for NCCL, the nvcc of CUDA 12.
ARG BASE=nvidia/cuda:12.8.1-devel-ubuntu24.04
FROM ${BASE}
WORKDIR /opt/hvd_detect

COPY launch/system_packages.sh launch/
RUN launch/system_packages.sh

# For CPUs: --build-arg BASE=debian:12 --build-arg EXTRAS=test
ARG EXTRAS=cuda
COPY . .
RUN make install

ENV PATH=/opt/hvd_detect/.venv/bin:${PATH}
CMD ["python", "-m", "hvd_detect.doctor"]
