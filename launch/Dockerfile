# From the repository's root: docker build -f launch/Dockerfile -t hvd_detect .
# The base needs apt and Python 3.11 or later. The cuda extra brings CUDA's libraries.
ARG BASE=nvidia/cuda:12.8.1-base-ubuntu24.04
FROM ${BASE}
WORKDIR /opt/hvd_detect

COPY launch/system_packages.sh launch/
RUN launch/system_packages.sh

# For CPUs: --build-arg BASE=debian:12 --build-arg EXTRAS=test
ARG EXTRAS=cuda
COPY . .
RUN make install

ENV PATH=/opt/hvd_detect/.venv/bin:${PATH}
# Google Kubernetes Engine mounts the driver here, and tells the loader nothing.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
CMD ["python", "-m", "hvd_detect.doctor"]
