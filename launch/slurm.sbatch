#!/usr/bin/env bash
# Trains under SLURM with one task for each GPU. With the environment active:
#
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8 --time=4:00:00 \
#       launch/slurm.sbatch --config retinanet_r50_coco --data /data/coco --output runs/coco
#
# Two minutes before the time limit, the job saves, requeues itself, and later resumes.
# Arguments go to hvd_detect.train, or with COMMAND=doctor to that.
#
#SBATCH --job-name=hvd_detect
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail
: "${SLURM_JOB_ID:?submit this script with sbatch}"

tasks=()
if [[ -z ${SLURM_NTASKS:-}${SLURM_NTASKS_PER_NODE:-} && -n ${SLURM_GPUS_ON_NODE:-} ]]; then
    tasks=(--ntasks=$((SLURM_GPUS_ON_NODE * SLURM_JOB_NUM_NODES)))
fi
# Some releases of srun do not inherit this.
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi

out_of_time=false
trap 'out_of_time=true; kill -USR1 "$step"' USR1
# On scancel, requeue or preemption, SLURM signals the tasks itself. Wait while they save.
trap 'out_of_time=false' TERM

srun --mpi="${SLURM_MPI_TYPE:-pmix}" --kill-on-bad-exit=1 "${tasks[@]}" \
    python -m "hvd_detect.${COMMAND:-train}" "$@" &
step=$!
# A trap cuts a wait short.
while wait "$step"; status=$?; kill -0 "$step" 2>/dev/null; do :; done

if $out_of_time && ((status != 0)); then
    echo "The time limit is near: requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
