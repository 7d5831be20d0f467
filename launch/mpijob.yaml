# Trains on 2 workers of 4 GPUs under Kubeflow's MPI Operator: kubectl apply -f launch/mpijob.yaml
# Put in your image (launch/Dockerfile), your volume claim and the arguments of train.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: hvd-detect
spec:
  slotsPerWorker: 4 # the GPUs of a worker
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    cleanPodPolicy: Running
    # The launcher restarts after a crash, and resumes from the last checkpoint. But an evicted
    # worker fails the MPIJob for good. To resume then: kubectl replace --force -f launch/mpijob.yaml
    backoffLimit: 6
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - name: launcher
              image: hvd_detect
              command:
                - mpirun
                - --allow-run-as-root
                - --bind-to
                - none
                - --mca
                - plm_rsh_args
                - -o ConnectionAttempts=10 -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null
                - -x
                - PATH
                - -x
                - LD_LIBRARY_PATH
                - /opt/hvd_detect/.venv/bin/python
                - -m
                - hvd_detect.train
              args: [--config, retinanet_r50_coco, --data, /storage/coco, --output, /storage/runs/coco]
    Worker:
      replicas: 2
      template:
        spec:
          terminationGracePeriodSeconds: 90
          containers:
            - name: worker
              image: hvd_detect
              # The operator mounts the keys with modes that sshd would refuse.
              command: [/usr/sbin/sshd, -De, -o, StrictModes=no]
              lifecycle:
                # Kubernetes signals only sshd. This has the ranks save before the pod goes.
                preStop:
                  exec:
                    command:
                      - sh
                      - -c
                      - ranks='^[^ ]*python -m hvd_detect'; pkill -USR1 -f "$ranks"; pidwait -f "$ranks"; true
              resources:
                limits:
                  nvidia.com/gpu: 4
              volumeMounts:
                - {name: storage, mountPath: /storage}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - name: storage
              persistentVolumeClaim: {claimName: hvd-detect}
            # NCCL needs more than a container's 64 MB.
            - name: shared-memory
              emptyDir: {medium: Memory}
