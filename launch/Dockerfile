# From the repository's root: docker build -f launch/Dockerfile -t hvd_detect .
# The base needs apt and Python 3.11 or later. The cuda extra brings CUDA's libraries. NVIDIA's own
# images would refuse to start on a driver that is older than their CUDA.
ARG BASE=debian:12
FROM ${BASE}
WORKDIR /opt/hvd_detect

COPY launch/system_packages.sh launch/
RUN launch/system_packages.sh

# For CPUs: --build-arg EXTRAS=test
ARG EXTRAS=cuda
COPY . .
RUN make install

ENV PATH=/opt/hvd_detect/.venv/bin:${PATH}
# NVIDIA's container runtime mounts the GPUs and the driver only where it finds these.
ENV NVIDIA_VISIBLE_DEVICES=all
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Google Kubernetes Engine mounts the driver here, and tells the loader nothing.
ENV PATH=${PATH}:/usr/local/nvidia/bin
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
CMD ["python", "-m", "hvd_detect.doctor"]
